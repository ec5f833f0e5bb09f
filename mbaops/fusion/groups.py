"""Runs the matcher's groups on the ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.fusion.eligibility import (
    geometry_of,
    is_depthwise,
    is_same_3x3,
    is_unmodified,
    prepared_of,
    takes,
)
from mbaops.fusion.matcher import Group, Layer, is_bottleneck, match
from mbaops.ops import dense_conv, depthwise, dispatch, linear, mrb, narrow_conv, norm_act
from mbaops.ops.checks import check_epilogue, check_parts
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.reference.activation import HARDSWISH, NONE, activate
from mbaops.reference.crop import crop
from mbaops.reference.epilogue import Epilogue, with_bias
from mbaops.reference.geometry import POINTWISE
from mbaops.reference.norm_act import concatenate
from mbaops.selection.backend import backend_of
from mbaops.selection.choice import Candidate, Choice

#: A convolution of a given input, which waits for its epilogue and its residual.
Convolve = Callable[[Epilogue, Tensor | None], Tensor]


def is_map(x: Any) -> bool:
    """Whether ``x`` is a batch of dense floating-point maps."""
    return (
        isinstance(x, Tensor)
        and x.dim() == 4
        and x.is_floating_point()
        and not x.is_nested
        and x.layout == torch.strided
    )


def run(layers: Iterable[Layer], x: Any, strict: bool = False) -> Any:
    """Equals calling ``layers`` in turn on ``x``, fused as far as they allow.

    In training, a BatchNorm that sees one value for each channel uses its running statistics.
    With ``strict`` it raises an error, as stock does.
    """
    groups = match(layers)
    if is_bottleneck(groups) and is_map(x) and _bind(groups[0].conv, x):
        return _run_bottleneck(groups, x, strict)
    return _run_groups(groups, x, strict)


def run_narrow(
    conv: Any, parts: Sequence[Tensor], *after: Layer, size: Sequence[int] | None = None
) -> Tensor:
    """``run([conv, *after], cat(parts))`` for a convolution of few channels, or a transposed one.

    ``size`` crops the convolution's result at the bottom and right.
    """
    if not _is_narrow(conv, parts):
        return run(after, crop(conv(concatenate(parts)), size))
    settings = conv.weight, conv.stride[0], conv.padding[0], conv.transposed, size
    return _run_from(conv, lambda epilogue, _: narrow_conv.run(parts, *settings, epilogue), after)


def run_after(conv: nn.Conv2d, total: Tensor, *after: Layer) -> Tensor:
    """``run([conv, *after], x)``, given the convolution's result before its bias."""
    return _run_from(conv, lambda epilogue, _: norm_act.finish(total, epilogue), after)


def _run_from(conv: nn.Module, convolve: Convolve, after: Iterable[Layer]) -> Tensor:
    first, *others = match(after, conv)
    return _run_groups(others, _run_conv(first, convolve, False), False)


def run_joined(layers: Iterable[Layer], parts: Sequence[Tensor]) -> Tensor:
    """``run(layers, cat(parts, dim=1))``, where a first norm does the concatenating too."""
    parts, groups = check_parts("norm_act", parts), match(layers)
    if not groups or groups[0].called is not None or groups[0].conv is not None:
        return _run_groups(groups, concatenate(parts), False)
    return _run_groups(groups[1:], _run_epilogue(groups[0], parts, False), False)


def run_conv(conv: nn.Conv2d, x: Any) -> Tensor:
    """The ``forward`` of a convolution layer."""
    convolve = _bind(conv, x) if is_map(x) else None
    return convolve(with_bias(conv.bias), None) if convolve else nn.Conv2d.forward(conv, x)


def run_linear(layer: nn.Linear, x: Any) -> Tensor:
    """The ``forward`` of a linear layer."""
    weight = layer.weight
    dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    if dense and x.shape[-1:] == weight.shape[1:] and takes(weight, x, dispatch.compute_dtype(x)):
        return linear.run(x, weight, layer.bias, None, prepared_of(layer))
    return nn.functional.linear(x, weight, layer.bias)


def _bind(conv: nn.Conv2d, x: Tensor) -> Convolve | None:
    """None where the layer has to be called: for want of a kernel, or to raise its own error."""
    geometry = geometry_of(conv)
    if geometry is None or not (conv.groups == 1 or is_depthwise(conv)) or not backend_of(x):
        return None
    weight = conv.weight
    fits = (
        x.shape[1] == weight.shape[1] * conv.groups
        and min(geometry.output_size(x.shape, weight.shape)) > 0
    )
    if not (fits and takes(weight, x, dispatch.compute_dtype(x))):
        return None
    if conv.groups > 1:
        return lambda epilogue, _: depthwise.run(x, weight, geometry, epilogue)
    return lambda *ending: dense_conv.run(x, weight, geometry, *ending, prepared_of(conv))


def _is_narrow(conv: Any, parts: Sequence[Tensor]) -> bool:
    if not is_unmodified(conv, nn.Conv2d, nn.ConvTranspose2d) or conv.padding_mode != "zeros":
        return False
    kernel, stride, padding, first = conv.kernel_size, conv.stride, conv.padding, parts[0]
    if isinstance(padding, str) or conv.dilation != (1, 1) or any(conv.output_padding):
        return False
    if kernel[0] != kernel[1] or stride[0] != stride[1] or padding[0] != padding[1]:
        return False
    return (
        conv.groups == 1
        and is_map(first)
        and backend_of(first) is not None
        and norm_act.joined_shape(parts)[1] == conv.in_channels
        and conv.weight.dtype in (dispatch.compute_dtype(first), dispatch.accumulator(first.dtype))
    )


def _run_groups(groups: Sequence[Group], x: Any, strict: bool) -> Any:
    for group in groups:
        if group.called is not None:
            x = group.called(x)
        elif group.conv is None:
            x = _run_epilogue(group, [x], strict)
        elif convolve := is_map(x) and _bind(group.conv, x):
            x = _run_conv(group, convolve, strict, _takes_residual(group, x))
        else:
            x = _run_epilogue(group, [group.conv(x)], strict)
    return x


def _takes_residual(group: Group, x: Tensor) -> bool:
    """Whether the group's convolution of ``x`` can add its residual, with nothing to broadcast."""
    conv, residual, geometry = group.conv, group.residual, geometry_of(group.conv)
    if residual is None or geometry is None or conv.groups > 1:
        return False
    shape = x.shape[0], conv.out_channels, *geometry.output_size(x.shape, conv.weight.shape)
    return residual.shape == shape and residual.dtype == dispatch.compute_dtype(x)


def _fixed_epilogue(group: Group) -> Epilogue | None:
    """All that follows the group's convolution, its bias included, unless that needs two passes."""
    conv, bias = group.conv, group.conv.bias
    if not group.has_fixed_norm() or (group.norm is not None and dispatch.needs_grad(bias)):
        return None
    return group.epilogue(conv.out_channels, bias=bias)


def _run_conv(
    group: Group, convolve: Convolve, strict: bool, takes_residual: bool = False
) -> Tensor:
    epilogue = _fixed_epilogue(group) if group.residual is None or takes_residual else None
    if epilogue is not None:
        return convolve(epilogue, group.residual)
    return _run_epilogue(group, [convolve(with_bias(group.conv.bias), None)], strict)


def _run_epilogue(group: Group, parts: list[Any], strict: bool) -> Any:
    """The group's norm, residual and activation of the concatenated parts."""
    first, norm, residual = parts[0], group.norm, group.residual
    if norm is None and (residual is None or not is_map(first)) and group.slope is None:
        x = first if len(parts) == 1 else concatenate(parts)
        return activate(x if residual is None else x + residual, group.activation)
    if not is_map(first):
        x = first if norm is None else norm(first)  # a BatchNorm2d raises its own error here
        return activate(x if residual is None else x + residual, group.activation, group.slope)
    n, channels, height, width = shape = norm_act.joined_shape(parts)
    if residual is not None and (residual.dtype != first.dtype or residual.shape != shape):
        # The sum promotes or broadcasts, so it is a step of its own.
        normalise = Group()
        normalise.norm = norm
        x = _run_epilogue(normalise, parts, strict) + residual
        return activate(x, group.activation, group.slope)
    if strict and norm is not None and norm.training and n * height * width == 1:
        norm(first)  # raises stock's error
    epilogue = group.epilogue(channels, n * height * width)
    check_epilogue("norm_act", epilogue, shape, first)
    return norm_act.run(parts, epilogue, residual)


def _mrb_layers(groups: Sequence[Group]) -> list[mrb.Layer] | None:
    """The groups as the MRB's kernels take them; None if they are another kind of block."""
    middle = groups[1].conv
    if len(groups) != 3 or not (is_same_3x3(middle) and is_depthwise(middle)):
        return None
    layers = []
    for group in groups:
        epilogue = _fixed_epilogue(group) if group.residual is None or group is groups[2] else None
        if epilogue is None:
            return None
        layers.append(mrb.Layer(group.conv.weight, epilogue, prepared_of(group.conv)))
    return layers


def _as_mrb(groups: Sequence[Group], x: Tensor, strict: bool, layers: list[mrb.Layer]) -> Tensor:
    residual = groups[2].residual
    apart = residual is not None and not _takes_residual(groups[2], x)
    if mrb.is_standard(layers):
        operands = [tensor for layer in layers for tensor in (layer.weight, layer.epilogue.bias)]
        prepared = layers[0].prepared, layers[2].prepared
        out = mrb.run(x, operands, None if apart else residual, prepared)
        return out + residual if apart else out
    return _run_groups(groups, x, strict) if apart else mrb.infer(x, layers, residual)


def _in_nhwc(groups: Sequence[Group], x: Tensor, strict: bool, _: Any) -> Tensor:
    nhwc, last = to_nhwc(x), groups[-1]
    if last.residual is x:
        last.residual = nhwc
    return in_layout_of(x, _run_groups(groups, nhwc, strict))


_BOTTLENECK = Choice(
    "inverted_residual",
    lambda groups, x, strict, _: _run_groups(groups, x, strict),
    nhwc=Candidate(_in_nhwc),
    mrb=Candidate(
        _as_mrb,
        "mrb_forward",
        lambda p: (
            "standard" in p.traits
            or ("mrb" in p.traits and p.float32 and not (p.cuda or p.training))
        ),
    ),
)


def _run_bottleneck(groups: Sequence[Group], x: Tensor, strict: bool) -> Tensor:
    layers, traits = _mrb_layers(groups), []
    training = torch.is_grad_enabled()
    if layers is not None:
        tensors = [
            tensor for layer in layers for tensor in (layer.weight, *layer.epilogue.tensors())
        ]
        training = dispatch.needs_grad(x, groups[2].residual, *tensors)
        traits = ["standard" if mrb.is_standard(layers) else "mrb"]
        if [group.activation for group in groups] == [HARDSWISH, HARDSWISH, NONE]:
            traits.append("hardswish")
    chosen = _BOTTLENECK.pick(
        x,
        training,
        dtype=dispatch.compute_dtype(x),
        operand=groups[0].conv.weight.shape,
        geometry=geometry_of(groups[1].conv) or POINTWISE,
        out_channels=groups[-1].conv.out_channels,
        traits=tuple(traits),
    )
    return chosen(groups, x, strict, layers)
