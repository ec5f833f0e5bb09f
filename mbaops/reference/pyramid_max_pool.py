"""Adaptive max pooling to several grids."""

from collections.abc import Sequence

from torch import Tensor

from mbaops.reference.adaptive_pool import adaptive_max_pool


def pyramid_max_pool(x: Tensor, bins: Sequence[int]) -> list[Tensor]:
    """`[F.adaptive_max_pool2d(x, b) for b in bins]`, in a form that exports to ONNX at any size."""
    return [adaptive_max_pool(x, count, count) for count in bins]
