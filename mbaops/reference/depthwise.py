"""Depthwise convolution in stock PyTorch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """``F.conv2d`` with one group for each channel."""
    return F.conv2d(x, weight, bias, stride, padding, dilation, int(x.shape[-3]))
