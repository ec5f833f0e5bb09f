"""The overlap MobileNetV2 residual block (OMRB), which merges the branches of MBA-ASPP."""

from torch import Tensor, nn

from mbaops.nn._fused import omrb as fused
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.mrb import MRB
from mbaops.nn.norm_act import norm_act
from mbaops.ops.layout import in_layout_of
from mbaops.reference.activation import RELU


class OMRB(nn.Module):
    """Overlap MobileNetV2 residual block (OMRB), which merges concatenated branches.

    With z = conv1x1(x), it computes `dropout(relu(batch_norm(z))) + mrb(layer_norm(z))`.
    It maps (N, in_channels, H, W) to (N, out_channels, H, W).

    Args:
        in_channels: width of the input.
        out_channels: width of z and of the output. By default that of the input.
        expansion: how many times wider than z the `MRB` is inside.
        dropout: the probability of the dropout.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        expansion: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        width = in_channels if out_channels is None else out_channels
        self.overlap = DenseConv2d(in_channels, width, 1, bias=False)
        self.batch_norm = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(dropout)
        self.layer_norm = nn.LayerNorm(width, eps=1e-6)
        self.mrb = MRB(width, expansion * width)

    def forward(self, x: Tensor) -> Tensor:
        if (out := fused.forward(self, x)) is not None:
            return out
        return in_layout_of(x, self.refine(self.overlap(x)))

    @property
    def entry(self) -> nn.Conv2d:
        return self.overlap

    def refine(self, z: Tensor) -> Tensor:
        """All that follows the overlap convolution."""
        if (out := fused.refine(self, z)) is not None:
            return out
        normed = self.layer_norm(z.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.dropout(norm_act(z, self.batch_norm, RELU)) + self.mrb(normed)
