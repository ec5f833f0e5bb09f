"""A dense convolution and its epilogue, in stock PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.norm_act import norm_act


def dense_conv2d(
    x: Tensor,
    weight: Tensor,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] = 0,
    dilation: int | tuple[int, ...] = 1,
    epilogue: Epilogue = NO_EPILOGUE,
    residual: Tensor | None = None,
) -> Tensor:
    """``epilogue(conv2d(x, weight), residual)``."""
    bias, rest = epilogue.split_bias()
    return norm_act(F.conv2d(x, weight, bias, stride, padding, dilation), rest, residual)
