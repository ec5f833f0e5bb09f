"""Convolution, BatchNorm, ReLU: the building block of the DeepLab family."""

from torch import Tensor, nn

from mbaops.nn.dense_conv import DenseConv2d, FrozenConv2d
from mbaops.nn.freeze import can_fold, fold_norm
from mbaops.nn.norm_act import norm_act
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
        return norm_act(self.conv(x), self.norm, RELU)

    def frozen(self) -> nn.Module:
        if type(self) is not ConvBlock or not can_fold(self.conv, self.norm):
            return self
        return FrozenConv2d(fold_norm(self.conv, self.norm), relu=True)


def init_kaiming(module: nn.Module) -> None:
    """Draws the weight of every convolution and linear layer from Kaiming's normal."""
    for layer in module.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight)
