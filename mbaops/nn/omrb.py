"""The overlap MobileNetV2 residual block (OMRB), which merges the branches of MBA-ASPP."""

from torch import Tensor, nn

from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.freeze import can_fold, norm_as_affine
from mbaops.nn.mrb import MRB
from mbaops.nn.norm_act import fuses, norm_act, tail_of
from mbaops.ops.channels_last import in_layout_of, to_channels_last
from mbaops.ops.omrb import omrb_paths
from mbaops.reference.activation import RELU
from mbaops.reference.norm_act import NormAct
from mbaops.reference.omrb import channel_layer_norm


class ChannelAffine(nn.Module):
    """What is left of a frozen BatchNorm whose input has other readers, and so cannot absorb it."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(scale), nn.Parameter(shift)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.scale[:, None, None] + self.shift[:, None, None]).to(x.dtype)


class OMRB(nn.Module):
    """With z = conv1x1(x): `dropout(relu(batch_norm(z))) + mrb(layer_norm(z))`.

    `out_channels` defaults to `in_channels`; the MRB is `expansion` times as wide inside.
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
        self.batch_norm: nn.Module = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(dropout)
        self.layer_norm = nn.LayerNorm(width, eps=1e-6)
        self.mrb = MRB(width, expansion * width)

    def forward(self, x: Tensor) -> Tensor:
        return in_layout_of(x, self.refine(to_channels_last(self.overlap(x))))

    @property
    def entry(self) -> nn.Conv2d:
        return self.overlap

    def refine(self, z: Tensor) -> Tensor:
        """All that follows the overlap convolution."""
        norm = self.batch_norm
        layer_norm = (self.layer_norm.weight, self.layer_norm.bias, self.layer_norm.eps)
        if isinstance(norm, ChannelAffine):
            tail = NormAct(weight=norm.scale, bias=norm.shift)
        elif fuses(norm, None):
            tail = tail_of(norm, None, z.shape)
        else:  # a SyncBatchNorm at work, or a norm that the user has hooked or replaced
            vertical = self.dropout(norm_act(z, norm, RELU))
            return self.mrb(channel_layer_norm(z, *layer_norm), vertical)
        dropout = self.dropout.p if self.dropout.training else 0
        return self.mrb(*omrb_paths(z, tail, *layer_norm, dropout))

    def frozen(self) -> nn.Module:
        if can_fold(self.batch_norm):
            self.batch_norm = ChannelAffine(*norm_as_affine(self.batch_norm))
        return self
