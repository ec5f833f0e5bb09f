"""Adaptive pooling that also exports to ONNX, with dynamic sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.exporting import is_exporting


def adaptive_avg_pool(x: Tensor, height: int, width: int) -> Tensor:
    """`F.adaptive_avg_pool2d`."""
    if not is_exporting():
        return x if x.shape[2:] == (height, width) else F.adaptive_avg_pool2d(x, (height, width))
    return _averaging_matrix(x, 2, height) @ x @ _averaging_matrix(x, 3, width).T


def adaptive_max_pool(x: Tensor, height: int, width: int, max_window: int) -> Tensor:
    """`F.adaptive_max_pool2d`, for windows known to be no longer than `max_window`."""
    if not is_exporting():
        return x if x.shape[2:] == (height, width) else F.adaptive_max_pool2d(x, (height, width))
    for dim, count in ((2, height), (3, width)):
        start, end = _windows(x, dim, count)
        pooled = x.index_select(dim, start)
        for offset in range(1, max_window):
            pooled = pooled.maximum(x.index_select(dim, (start + offset).minimum(end - 1)))
        x = pooled
    return x


def _windows(x: Tensor, dim: int, count: int) -> tuple[Tensor, Tensor]:
    """The first index of each of `count` windows along `dim`, and the index past its end."""
    edges = torch.arange(count, device=x.device) * x.shape[dim]
    return edges // count, (edges + x.shape[dim] + count - 1) // count


def _averaging_matrix(x: Tensor, dim: int, count: int) -> Tensor:
    start, end = (edge[:, None] for edge in _windows(x, dim, count))
    position = torch.arange(x.shape[dim], device=x.device)
    return ((position >= start) & (position < end)).to(x.dtype) / (end - start).to(x.dtype)
