"""GoogLeNet for 32x32 images, with one of MBA-ASPP's aggregators after each Inception block."""

from typing import Literal

import torch
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.models.network import Network
from mbaops.nn.aggregators import create_aggregator
from mbaops.nn.conv_block import ConvBlock
from mbaops.ops.layout import to_nhwc

# Widths of each block: 1x1; reduce, 3x3; reduce, double 3x3; pool projection.
_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


class Inception(nn.Module):
    """Four parallel paths, concatenated, then an aggregator that keeps the width."""

    def __init__(self, in_channels: int, widths: tuple[int, ...], aggregator: str) -> None:
        super().__init__()
        point, single_reduce, single, double_reduce, double, pooled = widths
        self.out_channels = point + single + double + pooled
        self.point = ConvBlock(in_channels, point)
        self.single = nn.Sequential(
            ConvBlock(in_channels, single_reduce), ConvBlock(single_reduce, single, 3)
        )
        self.double_path = nn.Sequential(
            ConvBlock(in_channels, double_reduce),
            ConvBlock(double_reduce, double, 3),
            ConvBlock(double, double, 3),
        )
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), ConvBlock(in_channels, pooled))
        self.aggregator = (
            nn.Identity()
            if aggregator == "none"
            else create_aggregator(aggregator, self.out_channels, self.out_channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        paths = (self.point, self.single, self.double_path, self.pooled)
        return self.aggregator(torch.cat([path(x) for path in paths], 1))


class GoogLeNet(Network):
    """Three 3x3 convolutions, three stages of Inception blocks, and a linear classifier."""

    def __init__(self, num_classes: int, aggregator: str, in_channels: int = 3) -> None:
        super().__init__()
        channels = 192
        self.stem = nn.Sequential(
            ConvBlock(in_channels, 64, 3), ConvBlock(64, 64, 3), ConvBlock(64, channels, 3)
        )
        self.stages = nn.Sequential()
        for blocks in _STAGES:
            stage = nn.Sequential(nn.MaxPool2d(3, 2, 1))
            for widths in blocks:
                block = Inception(channels, widths, aggregator)
                stage.append(block)
                channels = block.out_channels
            self.stages.append(stage)
        self.dropout = nn.Dropout(0.4)
        self.classifier = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """Logits (N, classes) for images of any size."""
        features = self.stages(self.stem(to_nhwc(x)))
        return self.classifier(self.dropout(features.mean((2, 3))))


def googlenet(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    aggregator: Literal["conv", "mrb", "overlap_cnn", "omrb", "none"] = "omrb",
    in_channels: int = 3,
) -> GoogLeNet:
    """GoogLeNet, an image classifier; `aggregator` merges the paths of each Inception block."""
    if pretrained_backbone:
        raise InputError("googlenet has no pretrained backbone; set pretrained_backbone to false")
    return GoogLeNet(num_classes, aggregator, in_channels)
