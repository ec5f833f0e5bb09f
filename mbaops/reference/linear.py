"""A linear layer with a residual, in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """``F.linear(x, weight, bias) + residual``."""
    if residual is None:
        return F.linear(x, weight, bias)
    out = torch.addmm(residual.flatten(0, -2), x.flatten(0, -2), weight.T).view(residual.shape)
    return out if bias is None else out + bias
