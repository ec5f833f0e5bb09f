"""Adaptive pooling under the arguments of the pooling transformer."""

from torch import Tensor

from mbaops.reference import adaptive_pool
from mbaops.reference.adaptive_pool import adaptive_avg_pool

__all__ = ["adaptive_avg_pool", "adaptive_max_pool"]


def adaptive_max_pool(x: Tensor, height: int, width: int, max_window: int) -> Tensor:
    return adaptive_pool.adaptive_max_pool(x, height, width)
