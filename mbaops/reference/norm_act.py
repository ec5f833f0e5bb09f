"""BatchNorm, a residual and an activation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.activation import NONE, activate


class NormAct(NamedTuple):
    """``F.batch_norm``'s arguments and an activation. A tensor that is None drops its step.

    With ``batch_statistics`` the map's own mean and variance normalise it, and the running ones, if
    given, move toward them by ``momentum``. ``slope`` is PReLU's weight, one for each channel.
    """

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    slope: Tensor | None = None
    eps: float = 1e-5
    activation: int = NONE
    batch_statistics: bool = False
    momentum: float = 0.1


def concatenate(x: Tensor | Sequence[Tensor]) -> Tensor:
    """A map, or several joined over channels."""
    if isinstance(x, Tensor):
        return x
    return x[0] if len(x) == 1 else torch.cat(list(x), 1)


def norm_act(x: Tensor | Sequence[Tensor], tail: NormAct, residual: Tensor | None = None) -> Tensor:
    """``act(batch_norm(cat(x)) + residual)``."""
    x = concatenate(x)
    mean, variance, weight, bias, slope, eps, activation, batch_statistics, momentum = tail
    if batch_statistics or mean is not None:
        x = F.batch_norm(x, mean, variance, weight, bias, batch_statistics, momentum, eps)
    else:
        if weight is not None:
            x = x * weight.to(x.dtype)[:, None, None]
        if bias is not None:
            x = x + bias.to(x.dtype)[:, None, None]
    return activate(x if residual is None else x + residual, activation, slope)
