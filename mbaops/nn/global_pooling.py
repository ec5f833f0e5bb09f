"""Pyramid branches that pool the whole map to one vector.

Their output is of rank one, `vector[n, c] * mask[n, y, x]`. `forward` builds it the long way;
`factors` gives the two factors, so that a following 1x1 convolution can act on the vector.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.conv_block import ConvBlock, init_kaiming
from mbaops.nn.dense_conv import is_plain_pointwise
from mbaops.nn.plain import is_plain, is_same_3x3
from mbaops.ops.carafe import carafe_from_logits
from mbaops.ops.channels_last import in_layout_of
from mbaops.reference.adaptive_pool import adaptive_avg_pool
from mbaops.reference.crop import crop
from mbaops.reference.exporting import is_exporting

Pooling = Literal["avg", "max", "conv"]

# With a 5x5 window, a constant map has five kinds of row: two at each border, and the interior.
_DISTINCT_ROWS = 5


class GlobalPooling(nn.Module):
    """Global mean, maximum or depthwise convolution, then a 1x1 `ConvBlock`, broadcast back.

    The convolution spans `kernel_size` x `kernel_size`; other maps are first averaged to that size.
    """

    def __init__(
        self, in_channels: int, out_channels: int, pooling: Pooling = "avg", kernel_size: int = 33
    ) -> None:
        super().__init__()
        self.pooling, self.kernel_size = pooling, kernel_size
        if pooling == "conv":
            self.pool = nn.Conv2d(
                in_channels, in_channels, kernel_size, groups=in_channels, bias=False
            )
        self.project = ConvBlock(in_channels, out_channels)
        init_kaiming(self)

    def forward(self, x: Tensor) -> Tensor:
        return self._vector(x).expand(-1, -1, *x.shape[2:])

    def has_factors(self) -> bool:
        """Whether `factors` may stand in for calling the branch."""
        return is_plain(self, GlobalPooling)

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The vector (N, C) and the mask (N, H, W) whose product is `forward(x)`."""
        vector = self._vector(x).flatten(1)
        return vector, vector.new_ones(x.shape[0], *x.shape[2:])

    def frozen(self) -> nn.Module:
        if self.pooling == "conv" and is_plain(self.pool, nn.Conv2d):
            channels_innermost = self.pool.weight.permute(1, 2, 3, 0).contiguous()
            self.pool.weight = nn.Parameter(channels_innermost.permute(3, 0, 1, 2))
        return self

    def _vector(self, x: Tensor) -> Tensor:
        if self.pooling == "avg":
            pooled = x.mean((2, 3), keepdim=True)
        elif self.pooling == "max":
            # On the CPU, amax's backward pass makes five passes over the map.
            pools = x.is_cpu and x.requires_grad and not is_exporting()
            pooled = F.adaptive_max_pool2d(x, 1) if pools else x.amax((2, 3), keepdim=True)
        else:
            pooled = adaptive_avg_pool(x, self.kernel_size, self.kernel_size)
            if is_plain(self.pool, nn.Conv2d) and self.pool.bias is None:
                # A convolution with one output position is a weighted sum, which runs far faster.
                weight = in_layout_of(x, self.pool.weight.transpose(0, 1))
                pooled = (pooled * weight).sum((2, 3), keepdim=True)
            else:
                pooled = self.pool(pooled)
        return self.project(pooled)


class CARAFEPooling(GlobalPooling):
    """`GlobalPooling` broadcast to half the size, then upsampled by CARAFE.

    CARAFE's weights sum to 1 and its input is constant, so it only dims the border, where some
    of the weight falls on zero padding.
    """

    def __init__(
        self, in_channels: int, out_channels: int, pooling: Pooling = "avg", kernel_size: int = 33
    ) -> None:
        super().__init__(in_channels, out_channels, pooling, kernel_size)
        self.upsample = CARAFEPack(out_channels, scale_factor=2, up_kernel=_DISTINCT_ROWS)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        half = self._vector(x).expand(-1, -1, (height + 1) // 2, (width + 1) // 2)
        return crop(self.upsample(half), (height, width))

    def has_factors(self) -> bool:
        upsample = self.upsample
        return (
            is_plain(self, CARAFEPooling)
            and is_plain(upsample, CARAFEPack)
            and (upsample.scale_factor, upsample.up_kernel) == (2, _DISTINCT_ROWS)
            and upsample.up_group == 1
            and is_plain_pointwise(upsample.channel_compressor)
            and is_plain(upsample.content_encoder, nn.Conv2d)
            and is_same_3x3(upsample.content_encoder)
        )

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        vector = self._vector(x)
        height, width = x.shape[2:]
        small = (min((height + 1) // 2, _DISTINCT_ROWS), min((width + 1) // 2, _DISTINCT_ROWS))
        compressed = self.upsample.channel_compressor(vector)
        logits = self.upsample.content_encoder(compressed.expand(-1, -1, *small))
        ones = logits.new_ones(x.shape[0], 1, *small)
        mask = carafe_from_logits(ones, logits, _DISTINCT_ROWS)[:, 0]
        return vector.flatten(1), _stretch(_stretch(mask, 1, height), 2, width)


def _stretch(mask: Tensor, dim: int, size: int) -> Tensor:
    """Repeats the interior pair of rows of an upsampled 5-row mask until there are `size`."""
    interior = (size + 1) // 2 - (_DISTINCT_ROWS - 1)
    if interior > 1:
        before, pair, after = mask.split([4, 2, 4], dim)
        mask = torch.cat([before, *[pair] * interior, after], dim)
    return mask.narrow(dim, 0, size)
