"""Convolution, BatchNorm, ReLU: the building block of the DeepLab family."""

from torch import Tensor, nn

from mbaops import fusion
from mbaops.fusion.fold import fold_norms
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.reference.activation import RELU


class ConvBlock(nn.Module):
    """A bias-free convolution that keeps the size, then BatchNorm and ReLU.

    Where the norm sees one value per channel, it uses its running statistics in training too.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (kernel_size // 2)
        self.conv = DenseConv2d(
            in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return fusion.run([self.conv, self.norm, RELU], x)

    def fold(self) -> None:
        fold_norms(self, ["conv", "norm"])


def init_kaiming(module: nn.Module) -> None:
    """Draws the weight of every convolution and linear layer from Kaiming's normal."""
    for layer in module.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight)
