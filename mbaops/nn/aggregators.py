"""The four ways in which the MBA-ASPP paper merges concatenated branches.

Each begins with a 1x1 convolution, its `entry`, and `refine(z)` does the rest. A pyramid can
therefore apply `entry` branch by branch and never build the concatenation.
"""

from typing import Literal, get_args

from torch import Tensor, nn

from mbaops import fusion
from mbaops.errors import InputError
from mbaops.fusion.fold import fold_norms
from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB
from mbaops.reference.activation import RELU

AggregatorName = Literal["conv", "mrb", "overlap_cnn", "omrb"]


class ConvAggregator(nn.Module):
    """1x1 convolution, BatchNorm, ReLU and dropout, then a `ConvBlock` for each kernel size."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_sizes: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self.conv: nn.Conv2d = DenseConv2d(in_channels, out_channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.dropout = nn.Dropout(0.1)
        self.blocks = nn.Sequential(
            *(ConvBlock(out_channels, out_channels, size) for size in kernel_sizes)
        )

    def forward(self, x: Tensor) -> Tensor:
        return fusion.run([self.conv, self.norm, RELU, self.dropout, self.blocks], x)

    @property
    def entry(self) -> nn.Conv2d:
        return self.conv

    def refine(self, z: Tensor) -> Tensor:
        return fusion.run([self.norm, RELU, self.dropout, self.blocks], z)

    def fold(self) -> None:
        fold_norms(self, ["conv", "norm"])


def create_aggregator(
    name: str, in_channels: int, out_channels: int
) -> ConvAggregator | MRB | OMRB:
    """Builds the aggregator called `name`."""
    match name:
        case "conv":
            return ConvAggregator(in_channels, out_channels)
        case "mrb":
            return MRB(in_channels, 4 * out_channels, out_channels)
        case "overlap_cnn":
            return ConvAggregator(in_channels, out_channels, (1, 3, 1))
        case "omrb":
            return OMRB(in_channels, out_channels)
    raise InputError(
        f"unknown aggregator {name!r}; choose from {', '.join(get_args(AggregatorName))}"
    )
