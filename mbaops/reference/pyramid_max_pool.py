"""Adaptive max pooling to several grids."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.exporting import is_exporting


def pyramid_max_pool(x: Tensor, bins: Sequence[int]) -> list[Tensor]:
    """`[F.adaptive_max_pool2d(x, b) for b in bins]`, in a form that exports to ONNX at any size."""
    if is_exporting() or torch.onnx.is_in_onnx_export():
        return [_gathered_max(_gathered_max(x, count, 2), count, 3) for count in bins]
    return [F.adaptive_max_pool2d(x, count) for count in bins]


def _gathered_max(x: Tensor, count: int, dim: int) -> Tensor:
    """Pools one axis. Windows differ in length, so the shorter ones repeat their last element."""
    if count == 1:
        return x.amax(dim, keepdim=True)
    size = x.shape[dim]
    window = torch.arange(count, device=x.device)[:, None]
    first = window * size // count
    last = ((window + 1) * size - 1) // count
    index = torch.minimum(first + torch.arange(size // count + 2, device=x.device), last)
    return (x[:, :, index] if dim == 2 else x[:, :, :, index]).amax(dim + 1)
