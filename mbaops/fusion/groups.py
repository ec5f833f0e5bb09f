"""Runs the matcher's groups on the ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from mbaops._compat import parameters_of
from mbaops.fusion.eligibility import is_depthwise, is_map, prepared_of, takes, window_of
from mbaops.fusion.matcher import Group, add_reversed
from mbaops.ops import dense_conv, depthwise, dispatch, norm_act
from mbaops.ops.checks import check_batch
from mbaops.ops.convolution import grouped
from mbaops.ops.layout import is_nhwc
from mbaops.reference.activation import activate
from mbaops.reference.epilogue import Epilogue, with_bias
from mbaops.reference.norm_act import concatenate
from mbaops.selection.backend import backend_of

#: Runs a convolution whose input and weight are already given, with an epilogue and a residual.
Convolve = Callable[[Epilogue, Tensor | None], Tensor]


def _runs_depthwise(conv: nn.Conv2d) -> bool:
    return conv.groups > 1 and is_depthwise(conv)


def bind(conv: nn.Conv2d, x: Any) -> Convolve | None:
    """None where the layer has to be called: for want of a kernel, or to raise its own error."""
    if not (is_map(x) and backend_of(x) and (window := window_of(conv, x.shape))):
        return None
    (weight, _), (geometry, (bottom, right)), groups = parameters_of(conv), window, conv.groups
    shape, weight_shape = x.shape, weight.shape
    if shape[1] != weight_shape[1] * groups or not takes(weight, x):
        return None
    if min(window.output_size(shape, weight_shape)) < 1:
        return None
    if bottom or right:
        x = nn.functional.pad(x, (0, right, 0, bottom))
    prepared = prepared_of(conv)
    if _runs_depthwise(conv):
        return lambda epilogue, _: depthwise.run(x, weight, geometry, epilogue, prepared)
    return partial(
        grouped if groups > 1 else dense_conv.run, x, weight, geometry, prepared=prepared
    )


def _can_add(group: Group, x: Tensor) -> bool:
    """Whether the group's convolution of ``x`` can add any residual, with nothing to broadcast."""
    conv, residual = group.conv, group.residual
    if residual is None or _runs_depthwise(conv) or not (window := window_of(conv, x.shape)):
        return residual is None
    weight, _ = parameters_of(conv)
    shape = x.shape[0], weight.shape[0], *window.output_size(x.shape, weight.shape)
    return residual_fits(group, shape, dispatch.compute_dtype(x), is_nhwc(x) or is_nhwc(weight))


def residual_fits(group: Group, shape: Sequence[int], dtype: Any, nhwc: bool) -> bool:
    """Whether adding the group's residual to such a map keeps its shape, dtype and layout."""
    residual: Any = group.residual
    if not is_map(residual) or residual.shape != shape or residual.dtype != dtype:
        return False
    return group.add is not add_reversed or is_nhwc(residual) == nhwc


def run_groups(groups: Sequence[Group], x: Any, strict: bool = False) -> Any:
    for group in groups:
        if group.called is not None:
            x = group.called(x)
        elif group.conv is None:
            x = run_epilogue(group, [x], strict)
        elif (convolve := bind(group.conv, x)) is not None:
            x = run_bound(group, convolve, strict, _can_add(group, x))
        else:
            x = run_epilogue(group, [group.conv(x)], strict)
    return x


def run_bound(group: Group, convolve: Convolve, strict: bool, adds_residual: bool) -> Tensor:
    """The whole group, in the convolution's own pass if its epilogue allows that."""
    if adds_residual and (epilogue := group.conv_epilogue()):
        return convolve(epilogue, group.residual)
    return run_epilogue(group, [convolve(with_bias(group.conv.bias), None)], strict)


def run_epilogue(group: Group, parts: list[Any], strict: bool = False) -> Any:
    """The group's norm, residual and activation of the concatenated parts."""
    x, norm, residual = parts[0], group.norm, group.residual
    if not is_map(x):
        x = x if norm is None else _stock_norm(norm, x)  # a BatchNorm2d raises its error here
    elif norm is None and residual is None and group.slope is None:
        x = concatenate(parts)
    else:
        n, channels, height, width = shape = norm_act.joined_shape(parts)
        if strict and norm is not None and norm.training and n * height * width == 1:
            _stock_norm(norm, x)  # this raises stock's error
        if residual is None or residual_fits(group, shape, x.dtype, is_nhwc(x)):
            epilogue = group.epilogue(channels, n * height * width)
            if epilogue.batch_statistics:
                check_batch("norm_act", shape)
            out = norm_act.run(parts, epilogue, residual)
            # Autocast casts the input of stock's PReLU.
            return dispatch.autocast(out)[0] if strict and group.slope is not None else out
        x = run_epilogue(Group(norm=norm), parts, strict)
    x = x if residual is None else group.add(x, residual)
    return activate(x, group.activation, group.slope)


def _stock_norm(norm: Any, x: Any) -> Tensor:
    """The norm alone, without any activation that a subclass of timm's holds."""
    base: Any = nn.SyncBatchNorm if isinstance(norm, nn.SyncBatchNorm) else nn.BatchNorm2d
    return base.forward(norm, x)
