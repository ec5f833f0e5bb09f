"""CAP-weighted concatenation in stock PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def cap_scales(weights: Tensor) -> Tensor:
    """``n * softmax(weights)``, in float32 at least."""
    wide = torch.promote_types(weights.dtype, torch.float32)
    return weights.shape[0] * weights.softmax(0, dtype=wide)


def cap_concat(branches: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Scales each branch by its share of ``n * softmax(weights)``, and joins the channels."""
    scales = cap_scales(weights).unbind()
    scaled = [(b * scale).to(b.dtype) for b, scale in zip(branches, scales, strict=True)]
    return torch.cat(scaled, 1)
