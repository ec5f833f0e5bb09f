"""Several poolings of a whole map to one value for each channel, in stock PyTorch."""

import torch
from torch import Tensor

from mbaops.reference.adaptive_pool import adaptive_avg_pool


def global_pools(
    x: Tensor, weight: Tensor | None, mean: bool, maximum: bool, readers: int = 0
) -> tuple[Tensor, ...]:
    """The poolings that are asked for, stacked as (count, N, C), and then x for each reader."""
    pooled = [x.mean((2, 3))] if mean else []
    if maximum:
        pooled.append(x.amax((2, 3)))
    if weight is not None:
        weighted = adaptive_avg_pool(x, *weight.shape[2:]) * weight.transpose(0, 1).to(x.dtype)
        pooled.append(weighted.sum((2, 3)).to(x.dtype))
    return torch.stack(pooled), *[x] * readers
