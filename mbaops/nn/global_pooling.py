"""Pyramid branches that pool the whole map to one vector, and spread it out again."""

from torch import Tensor, nn

from mbaops.fusion.eligibility import is_unmodified
from mbaops.nn._fused import global_pooling as fused
from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.conv_block import ConvBlock, init_kaiming
from mbaops.reference.adaptive_pool import adaptive_avg_pool
from mbaops.reference.crop import crop
from mbaops.reference.pooled_levels import Pooling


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
        return self.vector(x).expand(-1, -1, *x.shape[2:])

    def vector(self, x: Tensor) -> Tensor:
        """The pooled and projected map, (N, C, 1, 1)."""
        if self.pooling == "avg":
            pooled = x.mean((2, 3), keepdim=True)
        elif self.pooling == "max":
            pooled = fused.maximum(x)
        else:
            pooled = fused.convolve(
                self.pool, adaptive_avg_pool(x, self.kernel_size, self.kernel_size)
            )
        return self.project(pooled)

    def frozen(self) -> nn.Module:
        """Stores the pooling weight with its channels innermost, as NHWC maps have them."""
        if self.pooling == "conv" and is_unmodified(self.pool, nn.Conv2d):
            channels_innermost = self.pool.weight.permute(1, 2, 3, 0).contiguous()
            self.pool.weight = nn.Parameter(channels_innermost.permute(3, 0, 1, 2))
        return self


class CARAFEPooling(GlobalPooling):
    """`GlobalPooling` broadcast to half the size, then upsampled by CARAFE.

    CARAFE's weights sum to 1 and its input is constant, so it only dims the border, where some
    of the weight falls on zero padding.
    """

    def __init__(
        self, in_channels: int, out_channels: int, pooling: Pooling = "avg", kernel_size: int = 33
    ) -> None:
        super().__init__(in_channels, out_channels, pooling, kernel_size)
        self.upsample = CARAFEPack(out_channels, scale_factor=2, up_kernel=5)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        half = self.vector(x).expand(-1, -1, (height + 1) // 2, (width + 1) // 2)
        return crop(self.upsample(half), (height, width))
