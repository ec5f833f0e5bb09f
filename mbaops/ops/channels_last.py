"""Moves maps to the layout that the matrix-product kernels read, and results back."""

from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch

_FORMATS = {False: torch.contiguous_format, True: torch.channels_last}
_LEAST_ELEMENTS = 1 << 15  # below this, a stock copy takes less than calling the kernel

_change = dispatch.define(
    "change_layout(Tensor x, bool channels_last) -> Tensor",
    lambda x, channels_last: dispatch.new_map(x, x.shape, channels_last),
)


class _Change(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, channels_last: bool) -> Tensor:
        ctx.channels_last = channels_last
        return _change(x, channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _in_layout(grad, not ctx.channels_last), None


def _in_layout(x: Tensor, channels_last: bool) -> Tensor:
    if x.is_contiguous(memory_format=_FORMATS[channels_last]):
        return x
    if (
        x.dtype != torch.float32
        or not dispatch.runs_native("change_layout", x)
        or not x.is_contiguous(memory_format=_FORMATS[not channels_last])
        or x.numel() < _LEAST_ELEMENTS
    ):
        return x.contiguous(memory_format=_FORMATS[channels_last])
    return _Change.apply(x, channels_last) if dispatch.needs_grad(x) else _change(x, channels_last)


def runs_fused(x: Tensor) -> bool:
    """Whether a module should take its fast path on ``x``, and not its plain definition."""
    # Every back end has this kernel, so it stands for them all.
    return dispatch.runs_native("mrb_hidden_forward", x)


def to_channels_last(x: Tensor) -> Tensor:
    """``x`` as a dense channels-last map. The reference path keeps the caller's layout."""
    return _in_layout(x, True) if x.dim() == 4 and runs_fused(x) else x


def in_layout_of(x: Tensor, result: Tensor) -> Tensor:
    """The map ``result`` in the memory format of the map ``x``."""
    if x.dim() != 4 or not runs_fused(x):
        return result
    return _in_layout(result, dispatch.is_channels_last(x))


def pixel_rows(x: Tensor) -> Tensor:
    """A map (N, C, H, W) as a matrix (N * H * W, C): a view if the map is channels-last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def as_map(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of ``pixel_rows``, with the batch, height and width of ``like``."""
    return rows.view(like.shape[0], *like.shape[2:], rows.shape[1]).permute(0, 3, 1, 2)
