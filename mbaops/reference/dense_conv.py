"""A convolution with a residual and a ReLU after it, in stock PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def dense_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] = 0,
    dilation: int | tuple[int, ...] = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(conv2d(x, weight, bias) + residual)`; the last two steps are optional."""
    out = F.conv2d(x, weight, bias, stride, padding, dilation)
    if residual is not None:
        out = out.add_(residual) if out.shape == residual.shape else out + residual
    return out.relu_() if relu else out
