"""LayerNorm of several groups of channels, in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, eps: float, groups: int = 1
) -> tuple[Tensor, ...]:
    """Splits the last axis of ``x + shift`` into groups, and normalises each in x's dtype."""
    wide = torch.promote_types(x.dtype, weight.dtype)
    shifted = (x if shift is None else x + shift).to(wide)
    parts = [t.chunk(groups, -1) for t in (shifted, weight.to(wide), bias.to(wide))]
    return tuple(
        [F.layer_norm(z, w.shape, w, b, eps).to(x.dtype) for z, w, b in zip(*parts, strict=True)]
    )
