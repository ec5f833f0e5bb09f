"""The one layer that runs modules on fused kernels, for our own modules, `patch` and `freeze`."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from mbaops._compat import pads_itself, parameters_of
from mbaops.fusion.bottleneck import is_bottleneck, run_bottleneck
from mbaops.fusion.eligibility import is_map, is_narrow, is_strided, prepared_of, stock_type, takes
from mbaops.fusion.groups import Convolve, bind, run_bound, run_epilogue, run_groups
from mbaops.fusion.matcher import Add, Layer, match
from mbaops.ops import linear, narrow_conv, norm_act
from mbaops.ops.checks import check_parts
from mbaops.ops.prepared import autocast_weight
from mbaops.reference.crop import crop
from mbaops.reference.epilogue import with_bias
from mbaops.reference.norm_act import concatenate
from mbaops.selection.backend import backend_of

__all__ = ["Add", "run", "run_after", "run_conv", "run_joined", "run_linear", "run_narrow"]


def run(layers: Iterable[Layer], x: Any, strict: bool = False) -> Any:
    """Equals calling ``layers`` in turn on ``x``, fused as far as they allow.

    In training, a BatchNorm that sees one value for each channel uses its running statistics.
    With ``strict`` it raises an error, as stock does.
    """
    groups = match(layers)
    if is_bottleneck(groups) and is_map(x) and backend_of(x):
        return run_bottleneck(groups, x, strict)
    return run_groups(groups, x, strict)


def run_joined(layers: Iterable[Layer], parts: Tensor | Sequence[Tensor]) -> Tensor:
    """``run(layers, cat(parts, dim=1))``, where a first norm does the concatenating too."""
    parts, groups = check_parts("norm_act", parts), match(layers)
    if not groups or groups[0].called is not None or groups[0].conv is not None:
        return run_groups(groups, concatenate(parts))
    return run_groups(groups[1:], run_epilogue(groups[0], parts))


def run_narrow(conv: Any, parts: Sequence[Tensor], *after: Layer, size: Any = None) -> Tensor:
    """``run([conv, *after], cat(parts))`` for a convolution of few channels, or a transposed one.

    ``size`` crops the convolution's result at the bottom and right.
    """
    x = parts[0]
    fits = (
        is_narrow(conv)
        and is_map(x)
        and backend_of(x)
        and takes(weight := parameters_of(conv)[0], x)
    )
    if not (fits and norm_act.joined_shape(parts)[1] == conv.in_channels):
        return run(after, crop(conv(concatenate(parts)), size))
    settings = weight, conv.stride[0], conv.padding[0], conv.transposed, size
    if not after and parameters_of(conv)[1] is None:
        return narrow_conv.run(parts, *settings)
    return _run_from(conv, lambda epilogue, _: narrow_conv.run(parts, *settings, epilogue), after)


def run_after(conv: nn.Conv2d, total: Tensor, *after: Layer) -> Tensor:
    """``run([conv, *after], x)``, given the convolution's result before its bias."""
    return _run_from(conv, lambda epilogue, _: norm_act.finish(total, epilogue), after)


def _run_from(conv: nn.Module, convolve: Convolve, after: Iterable[Layer]) -> Tensor:
    first, *others = match(after, conv)
    return run_groups(others, run_bound(first, convolve, False, first.residual is None))


def run_conv(conv: nn.Conv2d, x: Any) -> Tensor:
    """The ``forward`` of a convolution layer."""
    if (convolve := bind(conv, x)) is None:
        stock: Any = stock_type(conv) if pads_itself(conv) else nn.Conv2d
        return stock.forward(conv, x)
    return convolve(with_bias(conv.bias), None)


def run_linear(layer: nn.Linear, x: Any) -> Tensor:
    """The ``forward`` of a linear layer."""
    weight, bias = parameters_of(layer)
    if is_strided(x) and x.shape[-1:] == weight.shape[1:] and takes(weight, x):
        if prepared := prepared_of(layer):
            weight, bias = autocast_weight(prepared, weight), autocast_weight(prepared, bias)
        return linear.run(x, weight, bias, None, prepared)
    return nn.functional.linear(x, weight, bias)
