"""DeepLabV3+ with the plain, the wide or the multi-branch (MBA) pyramid."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from torch import Tensor

from mbaops.errors import InputError
from mbaops.models.backbone import create_backbone, trunk_features
from mbaops.models.network import Network
from mbaops.nn.aggregators import AggregatorName
from mbaops.nn.aspp import ASPP, EXTRA_BRANCHES, MBAASPP, BranchName, Pyramid
from mbaops.nn.conv_block import ConvBlock, init_kaiming
from mbaops.nn.decoder import Decoder
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.ops.layout import in_layout_of
from mbaops.ops.resize import resize

_SKIP_STRIDE = 4
_SKIP_CHANNELS = 48
_DECODER_CHANNELS = 256


class DeepLabV3Plus(Network):
    """A trunk, a pyramid on its deepest map, and a decoder that adds its map at stride 4."""

    def __init__(
        self,
        num_classes: int,
        backbone: str,
        pretrained_backbone: bool | str,
        output_stride: int,
        create_pyramid: Callable[[int], Pyramid],
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        if output_stride not in (8, 16):
            raise InputError(f"output_stride must be 8 or 16, got {output_stride!r}")
        self.backbone, (shallow, deep) = create_backbone(
            backbone, (_SKIP_STRIDE, output_stride), pretrained_backbone, in_channels
        )
        self.pyramid = create_pyramid(deep)
        self.skip = ConvBlock(shallow, _SKIP_CHANNELS)
        self.decoder = Decoder(_SKIP_CHANNELS, self.pyramid.out_channels, _DECODER_CHANNELS)
        self.classifier = DenseConv2d(_DECODER_CHANNELS, num_classes, 1)
        for part in (self.skip, self.decoder, self.classifier):
            init_kaiming(part)

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the size of `x`."""
        return resize(self.logits(x), x.shape[2:])

    def logits(self, x: Tensor) -> Tensor:
        """Logits at a quarter of the size of `x`."""
        shallow, deep = trunk_features(self.backbone, x)
        features = self.decoder(self.skip(shallow), self.pyramid(deep))
        return in_layout_of(x, self.classifier(features))


def deeplabv3plus(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    backbone: str = "resnet50",
    output_stride: Literal[8, 16] = 16,
    rates: Sequence[int] | None = None,
    caps: bool = False,
    aggregator: AggregatorName = "conv",
    in_channels: int = 3,
) -> DeepLabV3Plus:
    """DeepLabV3+. The rates default to 6, 12, 18, and to twice that at output stride 8."""
    rates = _rates(rates, (6, 12, 18), output_stride)
    pyramid = partial(ASPP, rates=rates, caps=caps, aggregator=aggregator)
    return DeepLabV3Plus(
        num_classes, backbone, pretrained_backbone, output_stride, pyramid, in_channels
    )


def deeplabv3plus_wide(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    backbone: str = "resnet50",
    output_stride: Literal[8, 16] = 16,
    rates: Sequence[int] | None = None,
    caps: bool = False,
    aggregator: AggregatorName = "conv",
    in_channels: int = 3,
) -> DeepLabV3Plus:
    """DeepLabV3+ with branches of 512 channels, which matches the size of the MBA model."""
    rates = _rates(rates, (6, 12, 18), output_stride)
    pyramid = partial(ASPP, rates=rates, branch_channels=512, caps=caps, aggregator=aggregator)
    return DeepLabV3Plus(
        num_classes, backbone, pretrained_backbone, output_stride, pyramid, in_channels
    )


def deeplabv3plus_mba(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    backbone: str = "resnet50",
    output_stride: Literal[8, 16] = 16,
    rates: Sequence[int] | None = None,
    caps: bool = True,
    aggregator: AggregatorName = "omrb",
    branches: Sequence[BranchName] = EXTRA_BRANCHES,
    in_channels: int = 3,
) -> DeepLabV3Plus:
    """DeepLabV3+ with MBA-ASPP. The rates default to 2, 4, 8, and twice that at output stride 8."""
    rates = _rates(rates, (2, 4, 8), output_stride)
    pyramid = partial(MBAASPP, rates=rates, caps=caps, aggregator=aggregator, branches=branches)
    return DeepLabV3Plus(
        num_classes, backbone, pretrained_backbone, output_stride, pyramid, in_channels
    )


def _rates(given: Sequence[int] | None, usual: Sequence[int], output_stride: int) -> Sequence[int]:
    if given is not None:
        return given
    return [2 * rate for rate in usual] if output_stride == 8 else usual
