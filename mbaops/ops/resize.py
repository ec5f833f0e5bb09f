"""Bilinear enlarging: our own kernel for channels-last fp32 maps on the CPU, else stock."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.checks import check_map

_resize = dispatch.define(
    "resize(Tensor x, SymInt height, SymInt width, bool align_corners, bool transposed) -> Tensor",
    lambda x, height, width, *_: dispatch.new_map(x, (*x.shape[:2], height, width), True),
)


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, height: int, width: int, align_corners: bool, transposed: bool
    ) -> Tensor:
        ctx.reverse = (*x.shape[2:], align_corners, not transposed)
        return _resize(x, height, width, align_corners, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run = _Resize.apply if torch.is_grad_enabled() else _resize
        return run(grad, *ctx.reverse), None, None, None, None


def resize_wins(x: Tensor, size: Sequence[int]) -> bool:
    """Whether our kernel takes the map ``x`` to this size. It fills its vectors with channels."""
    return (
        x.dtype == torch.float32
        and dispatch.runs_native("resize", x)
        and dispatch.is_channels_last(x)
        and x.shape[1] >= 8
        and size[0] > x.shape[2]
        and size[1] > x.shape[3]
    )


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """``F.interpolate(x, size, mode="bilinear", align_corners=align_corners)``."""
    check_map("resize", "x", x)
    if not resize_wins(x, size):
        return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    run = _Resize.apply if dispatch.needs_grad(x) else _resize
    return run(x, size[0], size[1], align_corners, False)
