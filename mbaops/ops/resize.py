"""Bilinear resizing: our own kernel for enlarging NHWC maps in float32 on the CPU, or stock."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import needs_reference, reference_gradients
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem


def _define(name: str, taps: int) -> Any:
    def fake(x: Tensor, height: int, width: int, _: bool, transposed: bool) -> Tensor:
        channels = x.shape[1] * taps if transposed else x.shape[1] // taps
        return dispatch.new_map(x, (x.shape[0], channels, height, width), True)

    arguments = "Tensor x, SymInt height, SymInt width, bool align_corners, bool transposed"
    return dispatch.define(f"{name}({arguments}) -> Tensor", fake)


_resize, _resize_taps = _define("resize", 1), _define("resize_taps", 9)


def _stock(x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)


def _stock_taps(x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    taps = enumerate(_stock(x, size, align_corners).chunk(9, 1))
    shifted = [F.pad(tap, (1 - i // 3, i // 3 - 1, 1 - i % 3, i % 3 - 1)) for i, tap in taps]
    return sum(shifted[1:], shifted[0])


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, height: int, width: int, aligned: bool, taps: bool) -> Tensor:
        ctx.shape, ctx.aligned, ctx.taps = x.shape, aligned, taps
        return (_resize_taps if taps else _resize)(x, height, width, aligned, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel, stock = (_resize_taps, _stock_taps) if ctx.taps else (_resize, _stock)
        if not needs_reference(grad):
            return kernel(grad, *ctx.shape[2:], ctx.aligned, True), None, None, None, None
        # The op is linear, so its gradient is the same at any input.
        x, size = torch.zeros(ctx.shape, dtype=grad.dtype, requires_grad=True), grad.shape[2:]
        (grad_x,) = reference_gradients(lambda x: stock(x, size, ctx.aligned), [x], grad)
        return grad_x, None, None, None, None


def _on_kernel(x: Tensor, size: Sequence[int], align_corners: bool, taps: bool = False) -> Tensor:
    if dispatch.needs_grad(x):
        return _Resize.apply(x, size[0], size[1], align_corners, taps)
    return (_resize_taps if taps else _resize)(x, size[0], size[1], align_corners, False)


def _fits_kernel(p: Problem) -> bool:
    (height, width), (new_height, new_width) = p.size, p.operand
    return p.float32 and p.nhwc and new_height > height and new_width > width


_CHOICE = Choice("resize", _stock, kernel=Candidate(_on_kernel, "resize", _fits_kernel))
_TAPS = Choice(
    "resize_taps",
    _stock_taps,
    kernel=Candidate(partial(_on_kernel, taps=True), "resize_taps", lambda p: p.float32),
)


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """``F.interpolate(x, size, mode="bilinear", align_corners=align_corners)``."""
    chosen = _CHOICE.pick(x, dispatch.needs_grad(x), operand=(size[0], size[1]))
    return chosen(x, size, align_corners)


def as_taps(weight: Tensor) -> Tensor:
    """The weight of a 3x3 convolution as that of a 1x1 with nine outputs for each of its own."""
    return weight.permute(3, 2, 0, 1).flatten(0, 2)[..., None, None].contiguous()


def resize_taps(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """``conv2d(resize(y, size), weight, padding=1)``, given ``x = conv2d(y, as_taps(weight))``.

    A tap is a 1x1 convolution and a shift, and a 1x1 convolution commutes with resizing. So the
    multiplications fall by the ratio of the two maps' areas, and the resized map is never built.
    The kernel's result is NHWC for either layout of ``x``.
    """
    return _TAPS.pick(x, dispatch.needs_grad(x))(x, size, align_corners)
