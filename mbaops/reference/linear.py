"""A linear layer with a residual, in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops._compat import is_exporting


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """``F.linear(x, weight, bias) + residual``."""
    if residual is None:
        return F.linear(x, weight, bias)
    if is_exporting():  # OpenCV cannot load an int8 Gemm that adds a computed tensor.
        return F.linear(x, weight, bias) + residual
    out = torch.addmm(residual.flatten(0, -2), x.flatten(0, -2), weight.T).view(residual.shape)
    return out if bias is None else out + bias
