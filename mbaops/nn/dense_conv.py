"""A dense convolution layer that runs on the fastest kernel for its shape."""

import torch
from torch import Tensor, nn

from mbaops import fusion
from mbaops.fusion.eligibility import computes_as


@computes_as(nn.Conv2d)
class DenseConv2d(nn.Conv2d):
    """`nn.Conv2d`, with the same arguments and state."""

    def forward(self, input: Tensor) -> Tensor:
        return fusion.run_conv(self, input)

    def frozen(self) -> nn.Module:
        """Stock's convolution of an NHWC map would copy an NCHW weight at each call."""
        return self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
