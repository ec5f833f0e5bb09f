"""A dense convolution or its transpose over concatenated maps, then a norm and an activation."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.crop import crop
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.norm_act import concatenate, norm_act


def narrow_conv2d(
    x: Tensor | Sequence[Tensor],
    weight: Tensor,
    stride: int = 1,
    padding: int = 0,
    transposed: bool = False,
    size: Sequence[int] | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """``epilogue(conv(cat(x)))``. ``size`` crops the convolution at the bottom and right."""
    x = concatenate(x)
    convolve = F.conv_transpose2d if transposed else F.conv2d
    out = crop(convolve(x, weight.to(x.dtype), None, stride, padding), size)
    return norm_act(out, epilogue)
