"""The activations that kernels fuse, by the numbers of csrc/core/epilogue.h."""

import torch.nn.functional as F
from torch import Tensor

NONE, RELU, RELU6, PRELU, HARDSWISH, SILU = range(6)

_WITHOUT_PARAMETERS = {RELU: F.relu, RELU6: F.relu6, HARDSWISH: F.hardswish, SILU: F.silu}


def activate(
    x: Tensor, activation: int, slope: Tensor | None = None, inplace: bool = False
) -> Tensor:
    """Applies an activation. ``slope`` is PReLU's weight, and ``inplace`` lets it overwrite x."""
    if activation == NONE:
        return x
    if slope is not None and activation == PRELU:
        return F.prelu(x, slope.to(x.dtype))
    return _WITHOUT_PARAMETERS[activation](x, inplace)
