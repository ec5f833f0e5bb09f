"""CARAFE: content-aware upsampling, as mmcv defines it."""

import math
from typing import Any

import torch
from torch import Tensor

from mbaops import reference
from mbaops.ops import dispatch
from mbaops.ops.checks import check_int, check_map, check_operand

_LARGEST_WINDOW_OR_SCALE = 1023
_OPTIONS = (
    "int kernel_size, int groups, int scale_factor, bool from_logits, bool channels_last,"
    " bool masks_channels_last"
)


def _fake_forward(x: Tensor, masks: Tensor, *options: Any) -> Tensor:
    (n, c, h, w), (_, _, scale, _, channels_last, _) = x.shape, options
    return dispatch.new_map(x, (n, c, h * scale, w * scale), channels_last)


def _fake_backward(grad: Tensor, x: Tensor, masks: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    channels_last, masks_channels_last, want_x, want_masks = options[-4:]
    return (
        dispatch.new_map(x, x.shape, channels_last, want_x),
        dispatch.new_map(masks, masks.shape, masks_channels_last, want_masks),
    )


_forward = dispatch.define(
    f"carafe_forward(Tensor x, Tensor masks, {_OPTIONS}) -> Tensor",
    _fake_forward,
    lambda x, masks, k, *_, out_shape: 2 * math.prod(out_shape) * k * k,
)
_backward = dispatch.define(
    f"carafe_backward(Tensor grad, Tensor x, Tensor masks, {_OPTIONS}, bool want_x,"
    " bool want_masks) -> (Tensor, Tensor)",
    _fake_backward,
    lambda grad, x, masks, k, *rest, out_shape: 2 * math.prod(grad) * k * k * sum(rest[-2:]),
)


def _reference(x: Tensor, masks: Tensor, options: tuple[Any, ...]) -> Tensor:
    kernel_size, groups, scale_factor, from_logits, *_ = options
    function = reference.carafe_from_logits if from_logits else reference.carafe
    return function(x, masks, kernel_size, groups, scale_factor)


class _Carafe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, masks: Tensor, options: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, masks)
        ctx.options = options
        return _forward(x, masks, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = dispatch.reference_gradients(
                lambda x, masks: _reference(x, masks, ctx.options), saved, grad
            )
            return *grads, None
        want_x, want_masks = ctx.needs_input_grad[:2]
        grad_x, grad_masks = _backward(grad, *saved, *ctx.options, want_x, want_masks)
        return grad_x if want_x else None, grad_masks if want_masks else None, None


def check_window(op: str, name: str, size: Any) -> int:
    """Requires an odd window size, and returns it."""
    size = check_int(op, name, size, 1, _LARGEST_WINDOW_OR_SCALE)
    if size % 2 == 0:
        raise ValueError(f"{op}: {name} must be odd, got {size}")
    return size


def _reassemble(x: Tensor, masks: Tensor, k: int, groups: int, s: int, from_logits: bool) -> Tensor:
    op = "carafe_from_logits" if from_logits else "carafe"
    x, masks = dispatch.autocast(x, masks)
    check_map(op, "x", x)
    k = check_window(op, "kernel_size", k)
    groups = check_int(op, "groups", groups, 1)
    s = check_int(op, "scale_factor", s, 1, _LARGEST_WINDOW_OR_SCALE)
    n, c, h, w = x.shape
    if c % groups:
        raise ValueError(f"{op}: groups must divide the {c} channels of x, got {groups}")
    if from_logits:
        check_operand(op, "logits", masks, (n, groups * k * k * s * s, h, w), x)
    else:
        check_operand(op, "masks", masks, (n, groups * k * k, h * s, w * s), x)

    options: tuple[Any, ...] = (k, groups, s, from_logits)
    # The CPU kernel stages k² masks with a margin of k // 2, which would dwarf a small map.
    dwarfed = x.is_cpu and k > 15 and k > 2 * min(h, w)
    if dwarfed or not dispatch.runs_native("carafe_forward", x):
        return _reference(x, masks, options)
    options = (*options, dispatch.is_channels_last(x), dispatch.is_channels_last(masks))
    if dispatch.needs_grad(x, masks):
        return _Carafe.apply(x, masks, options)
    return _forward(x, masks, *options)


def carafe(
    x: Tensor, masks: Tensor, kernel_size: int, groups: int = 1, scale_factor: int = 2
) -> Tensor:
    """``out[n,c,Y,X] = Σ_ij masks[n, g·k² + i·k + j, Y, X] · x[n, c, Y//s + i - r, X//s + j - r]``

    Here k is ``kernel_size``, r is k // 2, s is ``scale_factor`` and g is the group of channel c.
    ``x`` is zero outside its bounds, and the masks are used as given.

    Args:
        x: (N, C, H, W). The output, (N, C, sH, sW), keeps its memory format.
        masks: (N, groups·k², sH, sW).
    """
    return _reassemble(x, masks, kernel_size, groups, scale_factor, False)


def carafe_from_logits(
    x: Tensor, logits: Tensor, kernel_size: int, groups: int = 1, scale_factor: int = 2
) -> Tensor:
    """``carafe`` with the masks ``softmax(pixel_shuffle(logits))``, which are never stored.

    Args:
        x: (N, C, H, W).
        logits: (N, groups·k²·s², H, W), the sub-pixel index varying fastest. The softmax runs over
            the k² taps of each group.
    """
    return _reassemble(x, logits, kernel_size, groups, scale_factor, True)
