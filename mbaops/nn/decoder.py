"""The decoder of DeepLabV3+: upsample, concatenate with a skip map, and convolve."""

import torch
from torch import Tensor

from mbaops.nn._fused import decoder as fused
from mbaops.nn.conv_block import ConvBlock
from mbaops.ops.dispatch import autocast
from mbaops.ops.resize import resize


class Decoder(ConvBlock):
    """A 3x3 `ConvBlock` on `skip` joined with `context`, which is resized bilinearly to fit it."""

    def __init__(self, skip_channels: int, context_channels: int, out_channels: int) -> None:
        super().__init__(skip_channels + context_channels, out_channels, 3)
        self.skip_channels = skip_channels

    def forward(self, skip: Tensor, context: Tensor) -> Tensor:  # type: ignore[override]
        if (out := fused.decoder(self, skip, context)) is not None:
            return out
        # Autocast on a GPU resizes in float32, which would make the concatenation float32 too.
        return super().forward(torch.cat(autocast(skip, resize(context, skip.shape[2:])), 1))
