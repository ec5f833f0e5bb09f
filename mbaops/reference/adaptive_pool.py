"""Adaptive pooling that also exports to ONNX with dynamic sizes, and is right on Apple's MPS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops._compat import is_exporting


def adaptive_avg_pool(x: Tensor, height: int, width: int) -> Tensor:
    """`F.adaptive_avg_pool2d`."""
    if _has_size(x, height, width):
        return x
    if is_exporting() or _breaks_mps(x, height, width):
        return _averaging_matrix(x, 2, height) @ x @ _averaging_matrix(x, 3, width).T
    return F.adaptive_avg_pool2d(x, (height, width))


def adaptive_max_pool(x: Tensor, height: int, width: int) -> Tensor:
    """`F.adaptive_max_pool2d`."""
    if _has_size(x, height, width):
        return x
    if is_exporting() or torch.onnx.is_in_onnx_export() or _breaks_mps(x, height, width):
        return _gathered_max(_gathered_max(x, 2, height), 3, width)
    return F.adaptive_max_pool2d(x, (height, width))


def _has_size(x: Tensor, height: int, width: int) -> bool:
    """An export with dynamic sizes must not depend on what the example's size happens to be."""
    is_dynamic = is_exporting() and torch.SymInt in map(type, (*x.shape[2:], height, width))
    return not is_dynamic and x.shape[2:] == (height, width)


def _breaks_mps(x: Tensor, height: int, width: int) -> bool:
    """On MPS, where the sizes do not divide, torch's average raises and its maximum is wrong."""
    return x.is_mps and bool(x.shape[2] % height or x.shape[3] % width)


def _windows(x: Tensor, dim: int, count: int) -> tuple[Tensor, Tensor]:
    """As columns: the first index of each of `count` windows along `dim`, and the one past it."""
    edges = torch.arange(count, device=x.device)[:, None] * x.shape[dim]
    return edges // count, (edges + x.shape[dim] + count - 1) // count


def _averaging_matrix(x: Tensor, dim: int, count: int) -> Tensor:
    start, end = _windows(x, dim, count)
    position = torch.arange(x.shape[dim], device=x.device)
    return ((position >= start) & (position < end)).to(x.dtype) / (end - start).to(x.dtype)


def _gathered_max(x: Tensor, dim: int, count: int) -> Tensor:
    """Pools one axis. Windows differ in length, so the shorter ones repeat their last element."""
    if isinstance(count, int) and count == 1:
        return x.amax(dim, keepdim=True)
    start, end = _windows(x, dim, count)
    longest = x.shape[dim] // count + 2
    index = torch.minimum(start + torch.arange(longest, device=x.device), end - 1)
    return (x[:, :, index] if dim == 2 else x[:, :, :, index]).amax(dim + 1)
