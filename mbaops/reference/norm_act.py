"""BatchNorm, a residual and an activation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.activation import activate
from mbaops.reference.epilogue import Epilogue


def concatenate(x: Tensor | Sequence[Tensor]) -> Tensor:
    """A map, or several joined over channels."""
    if isinstance(x, Tensor):
        return x
    return x[0] if len(x) == 1 else torch.cat(list(x), 1)


def norm_act(
    x: Tensor | Sequence[Tensor], epilogue: Epilogue, residual: Tensor | None = None
) -> Tensor:
    """``act(batch_norm(cat(x)) + residual)``."""
    x = concatenate(x)
    mean, variance, weight, bias, slope, eps, activation, batch_statistics, momentum, _ = epilogue
    if batch_statistics and epilogue.batches is not None:
        epilogue.batches.add_(1)
    if batch_statistics or mean is not None:
        x = F.batch_norm(x, mean, variance, weight, bias, batch_statistics, momentum, eps)
    else:
        if weight is not None:
            x = x * weight.to(x.dtype)[:, None, None]
        if bias is not None:
            x = x + bias.to(x.dtype)[:, None, None]
    return activate(x if residual is None else x + residual, activation, slope)
