"""Dense convolution for few channels, in NCHW, over several maps without their concat."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.channels_last import in_layout_of
from mbaops.ops.checks import check_int, check_operand, check_pair
from mbaops.ops.norm_act import (
    NO_TAIL,
    TAIL_SCHEMA,
    check_parts,
    check_tail,
    kernel_arguments,
    norm_act,
    parameters_of,
)
from mbaops.reference.activation import NONE, PRELU
from mbaops.reference.narrow_conv import narrow_conv2d as _reference
from mbaops.reference.norm_act import NormAct

_OP = "narrow_conv2d"

#: The geometry of a 1x1 at stride 1.
POINTWISE = (1, 1, 0)


def _fake_forward(parts: list[Tensor], *rest: Any) -> list[Tensor]:
    size, channels = rest[3:5]
    return [parts[0].new_empty((parts[0].shape[0], count, *size)) for count in channels]


def _fake_backward(_: Any, parts: list[Tensor], weight: Tensor, *rest: Any) -> list[Tensor]:
    want_weight, want_parts = rest[-2:]
    dtype = dispatch.accumulator(parts[0].dtype)
    return [
        weight.new_empty(weight.shape if want_weight else 0, dtype=dtype),
        *(dispatch.new_map(part, part.shape, False, want_parts) for part in parts),
    ]


def _flops(coarse: Sequence[int], weight: Sequence[int]) -> int:
    return 2 * math.prod((coarse[0], *coarse[2:], *weight))


# The geometry is the kernel size, stride and padding. The output is split into `channels`, and
# `addends` is empty or holds a map to add to each piece.
raw_forward = dispatch.define(
    "narrow_conv_forward(Tensor[] parts, Tensor filter, int[] geometry, bool transposed,"
    f" SymInt[] size, SymInt[] channels, Tensor[] addends, {TAIL_SCHEMA}) -> Tensor[]",
    _fake_forward,
    lambda parts, weight, _, transposed, *rest, out_shape: _flops(
        (parts if transposed else out_shape)[0], weight
    ),
)
# Returns the filter's gradient, then the maps' plus any `addends`.
raw_backward = dispatch.define(
    "narrow_conv_backward(Tensor[] grads, Tensor[] parts, Tensor filter, int[] geometry,"
    " bool transposed, Tensor[] addends, bool want_filter, bool want_parts) -> Tensor[]",
    _fake_backward,
    lambda grads, parts, weight, _, transposed, *rest, out_shape: (
        sum(rest[-2:]) * _flops((parts if transposed else grads)[0], weight)
    ),
)
# For a 1x1 of `tail(x)`: adds that map's gradient to `total`, and returns the filter's.
raw_backward_in_place = dispatch.define(
    "narrow_conv_backward_in_place(Tensor(a!) total, Tensor grad, Tensor x, Tensor filter,"
    f" {TAIL_SCHEMA}) -> Tensor",
    lambda _, grad, x, weight, *tail: x.new_empty(
        weight.shape, dtype=dispatch.accumulator(x.dtype)
    ),
    lambda _, grad, x, weight, *tail, out_shape: 2 * _flops(grad, weight),
)


class _NarrowConv(torch.autograd.Function):
    """Returns the convolution and, with ``relay``, an alias of each map."""

    @staticmethod
    def forward(
        ctx: Any,
        geometry: Sequence[int],
        transposed: bool,
        size: Sequence[int],
        relay: bool,
        weight: Tensor,
        *parts: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weight, *parts)
        ctx.geometry, ctx.transposed = geometry, transposed
        outs = [weight.shape[1 if transposed else 0]]
        (out,) = raw_forward(list(parts), weight, geometry, transposed, size, outs, [], *NO_TAIL)
        return (out, *parts) if relay else (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *relayed: Tensor) -> tuple[Tensor | None, ...]:
        weight, *parts = saved = ctx.saved_tensors
        geometry, transposed = ctx.geometry, ctx.transposed
        if torch.is_grad_enabled():
            grads = dispatch.reference_gradients(
                lambda w, *x: _reference(
                    x, w, geometry[1], geometry[2], transposed, grad.shape[2:]
                ),
                saved,
                grad,
            )
            if relayed:
                pairs = zip(grads[1:], relayed, strict=True)
                grads = (grads[0], *(other if own is None else own + other for own, other in pairs))
            return None, None, None, None, *grads
        want_weight, *want_parts = wanted = ctx.needs_input_grad[4:]
        options = (geometry, transposed, list(relayed), want_weight, any(want_parts))
        pairs = zip(raw_backward([grad], parts, weight, *options), wanted, strict=True)
        return None, None, None, None, *[g if w else None for g, w in pairs]


def _can_relay(maps: Sequence[Tensor], parts: Sequence[Tensor]) -> bool:
    """Whether autocast left the maps alone, and each gets a gradient."""
    return not torch.compiler.is_compiling() and all(
        part is given and part.requires_grad for given, part in zip(maps, parts, strict=True)
    )


def has_raw_ops(x: Tensor) -> bool:
    """Whether eager code may call the raw ops on ``x``."""
    return not torch.compiler.is_compiling() and dispatch.runs_native("narrow_conv_forward", x)


def fuses_tail(tail: NormAct) -> bool:
    """Whether a kernel can apply ``tail`` to each value as it writes it."""
    return not tail.batch_statistics and tail.activation in (NONE, PRELU)


def output_size(
    x: Tensor, kernel: int, stride: int, padding: int, transposed: bool
) -> tuple[int, int]:
    """The height and width of a convolution's whole result."""
    _, _, h, w = x.shape
    reach = kernel - 2 * padding
    if transposed:
        return (h - 1) * stride + reach, (w - 1) * stride + reach
    return (h - reach) // stride + 1, (w - reach) // stride + 1


def narrow_conv2d(
    x: Tensor | Sequence[Tensor],
    weight: Tensor,
    stride: int = 1,
    padding: int = 0,
    transposed: bool = False,
    size: Sequence[int] | None = None,
    tail: NormAct | None = None,
    relay: bool = False,
) -> Tensor:
    """``tail(F.conv2d(cat(x, dim=1), weight, None, stride, padding))``, or ``F.conv_transpose2d``.

    The CPU kernel takes kernel sizes up to 3 and strides up to 2, and works in NCHW. Elsewhere the
    convolution is stock, and only the tail is ours.

    Args:
        x: (N, C, H, W), or several such maps. The output keeps the memory format of the first.
        weight: (out, C, k, k), or (C, out, k, k) if transposed; in x's dtype or in float32.
        stride: one integer for both axes.
        padding: likewise.
        transposed: whether to run the transposed convolution.
        size: crops the convolution's result at the bottom and right to this height and width.
        tail: a norm, a bias and an activation, as in ``norm_act``.
        relay: may replace the maps in the list ``x`` with aliases, for their other readers to use.
            The backward kernel then adds those readers' gradients as it writes its own.
    """
    maps = x if isinstance(x, (list, tuple)) else (x,)
    parts = check_parts(_OP, dispatch.autocast(*maps) if maps else maps)
    first, channels = parts[0], sum([part.shape[1] for part in parts])
    shape = (channels, "out", "k", "k") if transposed else ("out", channels, "k", "k")
    check_operand(
        _OP, "weight", weight, shape, first, (first.dtype, dispatch.accumulator(first.dtype))
    )
    outs, kernel = weight.shape[1 if transposed else 0], weight.shape[2]
    if weight.shape[3] != kernel or weight.numel() == 0:
        raise ValueError(f"{_OP}: weight must be square and not empty, got {tuple(weight.shape)}")
    stride, padding = check_int(_OP, "stride", stride, 1), check_int(_OP, "padding", padding, 0)

    if not (
        dispatch.runs_native("narrow_conv_forward", first)
        and padding < kernel <= 3
        and stride <= 2
        and all([part.shape[1] for part in parts])
    ):
        out = _reference(parts, weight, stride, padding, transposed, size)
        return out if tail is None else norm_act(out, tail)

    whole = output_size(first, kernel, stride, padding, transposed)
    if min(whole) < 1:
        raise ValueError(
            f"{_OP}: x, {tuple(first.shape[2:])} with padding {padding}, is too small for a kernel "
            f"of size {kernel}"
        )
    if size is not None:
        height, width = check_pair(_OP, "size", size, 1)
        whole = min(height, whole[0]), min(width, whole[1])
    geometry = (kernel, stride, padding)
    if dispatch.needs_grad(weight, *parts):
        relay = relay and _can_relay(maps, parts)
        out, *aliases = _NarrowConv.apply(geometry, transposed, whole, relay, weight, *parts)
        if relay and isinstance(x, list):
            x[:] = aliases
    elif tail is not None and fuses_tail(tail) and not dispatch.needs_grad(*parameters_of(tail)):
        check_tail(_OP, tail, (first.shape[0], outs, *whole), first)
        (out,) = raw_forward(
            parts, weight, geometry, transposed, whole, [outs], [], *kernel_arguments(tail)
        )
        tail = None
    else:
        (out,) = raw_forward(parts, weight, geometry, transposed, whole, [outs], [], *NO_TAIL)
    out = out if tail is None else norm_act(out, tail)
    return in_layout_of(first, out) if dispatch.is_channels_last(first) else out
