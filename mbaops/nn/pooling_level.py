"""One level of the pyramid from which a pooling transformer takes its keys."""

from torch import Tensor, nn

from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.reference.pooled_levels import Pooling, shrink


class PoolingLevel(nn.Module):
    """Shrinks a map by `ratio` (1 or even), then adds a depthwise 3x3 convolution of the result."""

    def __init__(self, channels: int, ratio: int, pooling: Pooling) -> None:
        super().__init__()
        self.ratio = ratio
        self.pooling = pooling
        if pooling == "conv":
            self.pool = DepthwiseConv2d(channels, ratio, stride=ratio)
        self.position = DepthwiseConv2d(channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = shrink(x, self.ratio, self.pooling, self.pool if self.pooling == "conv" else None)
        return x + self.position(x)
