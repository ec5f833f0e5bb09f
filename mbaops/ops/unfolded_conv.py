"""A 3x3 convolution as one matrix product of the weight, where it lies, with unfolded pixels.

On a map of few pixels a convolution's time goes to its weight, which oneDNN first reorders.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.linear import linear


def unfolded_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """``F.conv2d`` of stride 1, with a channels-last result. The arguments are not checked."""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    pixels = torch.arange(padded.numel() // x.shape[1]).view(padded.shape[:3])
    for axis in (0, 1):
        pixels = pixels.unfold(1 + axis, 2 * dilation[axis] + 1, 1)
    pixels = pixels[..., :: dilation[0], :: dilation[1]]
    taps = padded.flatten(0, 2).index_select(0, pixels.flatten()).view(*pixels.shape[:3], 9, -1)
    if dispatch.is_channels_last(weight):
        weight = weight.permute(0, 2, 3, 1)
    else:
        taps = taps.transpose(3, 4)
    return linear(taps.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
