"""CARAFE: content-aware upsampling, as mmcv defines it."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from mbaops import reference
from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.checks import check_int, check_map, check_operand
from mbaops.ops.layout import is_nhwc
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_LARGEST_WINDOW_OR_SCALE = 1023
_OPTIONS = (
    "int kernel_size, int groups, int scale_factor, bool from_logits, bool nhwc, bool masks_nhwc"
)


class _Options(NamedTuple):
    kernel_size: int
    groups: int
    scale_factor: int
    from_logits: bool
    nhwc: bool
    masks_nhwc: bool


def _fake_forward(x: Tensor, masks: Tensor, *fields: Any) -> Tensor:
    (n, c, h, w), options = x.shape, _Options(*fields)
    scale = options.scale_factor
    return dispatch.new_map(x, (n, c, h * scale, w * scale), options.nhwc)


def _fake_backward(grad: Tensor, x: Tensor, masks: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, nhwc, masks_nhwc, want_x, want_masks = rest
    return (
        dispatch.new_map(x, x.shape, nhwc, want_x),
        dispatch.new_map(masks, masks.shape, masks_nhwc, want_masks),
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


def _stock(options: _Options, x: Tensor, masks: Tensor) -> Tensor:
    function = reference.carafe_from_logits if options.from_logits else reference.carafe
    return function(x, masks, options.kernel_size, options.groups, options.scale_factor)


_on_kernel = differentiable(
    "Carafe",
    lambda options, *inputs: (_forward(*inputs, *options), inputs),
    lambda options, wanted, grad, *inputs: _backward(grad, *inputs, *options, *wanted),
    _stock,
)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    (groups, s, k, _), (h, w), from_logits = p.operand, p.size, "carafe_from_logits" in p.traits
    x, taps = draw.map(), groups * k * k
    masks = draw.map(taps * s * s) if from_logits else draw.map(taps, (h * s, w * s))
    return _Options(k, groups, s, from_logits, p.nhwc, p.nhwc), x, masks


_CHOICE = Choice("carafe", _stock, _sample, kernel=Candidate(_on_kernel, "carafe_forward"))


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

    chosen = _CHOICE.pick(x, dispatch.needs_grad(x, masks), operand=(groups, s, k, k), traits=(op,))
    return chosen(_Options(k, groups, s, from_logits, is_nhwc(x), is_nhwc(masks)), x, masks)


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
