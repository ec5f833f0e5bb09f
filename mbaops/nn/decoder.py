"""The decoder of DeepLabV3+: upsample, concatenate with a skip map, and convolve."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.dense_conv import FrozenConv2d
from mbaops.nn.freeze import can_fold, fold_norm
from mbaops.nn.plain import is_same_3x3
from mbaops.ops import dispatch
from mbaops.ops.dense_conv import dense_conv2d
from mbaops.ops.resize import resize


class Decoder(ConvBlock):
    """A 3x3 `ConvBlock` on `skip` joined with `context`, which is resized bilinearly to fit it."""

    def __init__(self, skip_channels: int, context_channels: int, out_channels: int) -> None:
        super().__init__(skip_channels + context_channels, out_channels, 3)
        self.skip_channels = skip_channels

    def forward(self, skip: Tensor, context: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(_join(skip, context))

    def frozen(self) -> nn.Module:
        conv = self.conv
        if type(self) is not Decoder or not can_fold(conv, self.norm) or not is_same_3x3(conv):
            return self
        return FrozenDecoder(fold_norm(self.conv, self.norm), self.skip_channels)


class FrozenDecoder(nn.Module):
    """On the CPU, applies each of the nine taps to the context before it is enlarged.

    A tap is a 1x1 convolution and a shift, and a 1x1 convolution commutes with resizing. So the
    multiplies fall by the ratio of the two maps' areas, and the enlarged context is never built.
    """

    def __init__(self, conv: nn.Conv2d, skip_channels: int) -> None:
        super().__init__()
        self.conv = FrozenConv2d(conv, relu=True)
        self.skip_channels = skip_channels
        taps = conv.weight[:, skip_channels:].permute(3, 2, 0, 1)  # column, row, out, in
        self.taps = nn.Parameter(taps.flatten(0, 2)[..., None, None].contiguous())

    def forward(self, skip: Tensor, context: Tensor) -> Tensor:
        if (
            not dispatch.runs_native("gemm", context)
            or dispatch.needs_grad(context)
            or context.dtype != torch.float32
            or torch.is_autocast_enabled("cpu")
        ):
            return self.conv(_join(skip, context))
        batch, _, height, width = context.shape
        tapped = dense_conv2d(context, self.taps).permute(0, 2, 3, 1)
        rows = _enlarge(tapped.reshape(batch * height, width, 1, 3, -1), skip.shape[3])
        total = _enlarge(rows.view(batch, height, skip.shape[3], 3, -1), skip.shape[2])
        weight, residual = self.conv.weight[:, : self.skip_channels], total.permute(0, 3, 1, 2)
        return dense_conv2d(skip, weight, self.conv.bias, padding=1, residual=residual, relu=True)


def _join(skip: Tensor, context: Tensor) -> Tensor:
    return torch.cat([skip, resize(context, skip.shape[2:])], 1)


def _enlarge(taps: Tensor, size: int) -> Tensor:
    """Resizes axis 1 of (outer, length, inner, 3, C), and sums the three taps at their offsets.

    Gives (outer, size, inner, C), each row of which is a weighted sum of six rows of `taps`.
    """
    outer, length, inner, _, channels = taps.shape
    arange = partial(torch.arange, device=taps.device)
    tap = arange(3)
    position = arange(size)[:, None] + tap - 1
    source = ((position + 0.5) * (length / size) - 0.5).clamp(0, length - 1)
    before = source.long()
    fraction = (source - before).float()
    inside = ((position >= 0) & (position < size))[..., None]
    weights = torch.stack([1 - fraction, fraction], 2) * inside
    rows = torch.stack([before, (before + 1).clamp(max=length - 1)], 2) * 3 * inner + tap[:, None]
    origins = 3 * (arange(outer)[:, None] * length * inner + arange(inner))
    rows = origins.view(outer, 1, inner, 1) + rows.view(size, 1, 6)
    weights = weights.view(size, 1, 6).expand(rows.shape).reshape(-1, 6)
    table = taps.reshape(-1, channels)
    total = F.embedding_bag(rows.reshape(-1, 6), table, mode="sum", per_sample_weights=weights)
    return total.view(outer, size, inner, channels)
