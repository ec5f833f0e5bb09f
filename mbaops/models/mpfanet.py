"""MPFANet (Jeon and Rhee, 2021): a dilated trunk, MPFA and a 1x1 classifier."""

from typing import Literal

from torch import Tensor

from mbaops.models.backbone import create_backbone, trunk_features
from mbaops.models.network import Network
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.mpfa import MPFA
from mbaops.ops.layout import in_layout_of
from mbaops.ops.resize import resize


class MPFANet(Network):
    """The network of `mpfanet`."""

    def __init__(
        self,
        num_classes: int,
        backbone: str,
        pretrained_backbone: bool | str,
        output_stride: int,
        width: int,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        self.backbone, (channels,) = create_backbone(
            backbone, [output_stride], pretrained_backbone, in_channels
        )
        self.mpfa = MPFA(channels, width)
        self.classifier = DenseConv2d(width, num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the size of `x`."""
        return resize(self.logits(x), x.shape[2:])

    def logits(self, x: Tensor) -> Tensor:
        """Logits at the trunk's output stride."""
        (features,) = trunk_features(self.backbone, x)
        return in_layout_of(x, self.classifier(self.mpfa(features)))


def mpfanet(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    backbone: str = "resnet50",
    output_stride: Literal[8, 16] = 8,
    width: int = 512,
    in_channels: int = 3,
) -> MPFANet:
    """MPFANet. `width` is that of the aggregated map: a multiple of 16, such as 128 or 256."""
    return MPFANet(num_classes, backbone, pretrained_backbone, output_stride, width, in_channels)
