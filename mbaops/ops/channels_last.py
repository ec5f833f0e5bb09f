"""Moves maps to the layout that the matrix-product kernels read, and results back."""

import torch
from torch import Tensor

from mbaops.ops import dispatch


def runs_fused(x: Tensor) -> bool:
    """Whether a module should take its fast path on ``x``, and not its plain definition."""
    return dispatch.runs_native("mrb_hidden_forward", x)


def to_channels_last(x: Tensor) -> Tensor:
    """``x`` as a dense channels-last map. The reference path keeps the caller's layout."""
    if x.dim() != 4 or not runs_fused(x):
        return x
    return x.contiguous(memory_format=torch.channels_last)


def in_layout_of(x: Tensor, result: Tensor) -> Tensor:
    """The map ``result`` in the memory format of the map ``x``."""
    if not runs_fused(x):
        return result
    layout = torch.channels_last if dispatch.is_channels_last(x) else torch.contiguous_format
    return result.contiguous(memory_format=layout)


def pixel_rows(x: Tensor) -> Tensor:
    """A map (N, C, H, W) as a matrix (N * H * W, C): a view if the map is channels-last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def as_map(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of ``pixel_rows``, with the batch, height and width of ``like``."""
    return rows.view(like.shape[0], *like.shape[2:], rows.shape[1]).permute(0, 3, 1, 2)
