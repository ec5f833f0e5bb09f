"""The overlap MobileNetV2 residual block (OMRB), which merges the branches of MBA-ASPP."""

from typing import cast

from torch import Tensor, nn

from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.freeze import is_fixed_norm, norm_as_affine
from mbaops.nn.mrb import MRB
from mbaops.nn.norm_act import fuses, norm_act, tail_of
from mbaops.nn.plain import is_plain
from mbaops.ops.channels_last import in_layout_of, to_channels_last
from mbaops.ops.omrb import omrb_paths
from mbaops.reference.activation import RELU
from mbaops.reference.norm_act import NormAct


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
        norm, layer_norm, dropout = self.batch_norm, self.layer_norm, self.dropout
        plain = is_plain(layer_norm, nn.LayerNorm) and layer_norm.bias is not None
        plain = plain and is_plain(dropout, nn.Dropout)
        if plain and is_plain(norm, ChannelAffine):
            tail = NormAct(weight=cast(Tensor, norm.scale), bias=cast(Tensor, norm.shift))
        elif plain and fuses(norm, None):
            tail = tail_of(norm, None, z.shape)
        else:  # a SyncBatchNorm at work, or a layer that the user has hooked or replaced
            normed = layer_norm(z.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            return self.mrb(normed) + dropout(norm_act(z, norm, RELU))
        affine = (layer_norm.weight, layer_norm.bias, layer_norm.eps)
        normed, vertical = omrb_paths(z, tail, *affine, dropout.p if dropout.training else 0)
        if is_plain(self.mrb, MRB):
            return self.mrb(normed, vertical)
        return self.mrb(normed) + vertical

    def frozen(self) -> nn.Module:
        if is_fixed_norm(self.batch_norm):
            self.batch_norm = ChannelAffine(*norm_as_affine(self.batch_norm))
        return self
