"""Bilinear resizing: our own kernel for enlarging NHWC maps in float32 on the CPU, or stock."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import needs_reference, reference_gradients
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem

_resize = dispatch.define(
    "resize(Tensor x, SymInt height, SymInt width, bool align_corners, bool transposed) -> Tensor",
    lambda x, height, width, *_: dispatch.new_map(x, (*x.shape[:2], height, width), True),
)


def _stock(x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, height: int, width: int, align_corners: bool) -> Tensor:
        ctx.shape, ctx.align_corners = x.shape, align_corners
        return _resize(x, height, width, align_corners, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not needs_reference(grad):
            return _resize(grad, *ctx.shape[2:], ctx.align_corners, True), None, None, None
        # The op is linear, so its gradient is the same at any input.
        x, size = torch.zeros(ctx.shape, dtype=grad.dtype, requires_grad=True), grad.shape[2:]
        (grad_x,) = reference_gradients(lambda x: _stock(x, size, ctx.align_corners), [x], grad)
        return grad_x, None, None, None


def _on_kernel(x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    if dispatch.needs_grad(x):
        return _Resize.apply(x, size[0], size[1], align_corners)
    return _resize(x, size[0], size[1], align_corners, False)


def _fits_kernel(p: Problem) -> bool:
    (height, width), (new_height, new_width) = p.size, p.operand
    return p.float32 and p.nhwc and new_height > height and new_width > width


_CHOICE = Choice("resize", _stock, kernel=Candidate(_on_kernel, "resize", _fits_kernel))


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """``F.interpolate(x, size, mode="bilinear", align_corners=align_corners)``."""
    chosen = _CHOICE.pick(x, dispatch.needs_grad(x), operand=(size[0], size[1]))
    return chosen(x, size, align_corners)
