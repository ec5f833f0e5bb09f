"""A depthwise ``nn.Conv2d`` on the depthwise kernel."""

from typing import Any

from torch import Tensor, nn

from mbaops import fusion
from mbaops.fusion.eligibility import computes_as, prepared_of
from mbaops.ops.depthwise import depthwise_conv2d


@computes_as(nn.Conv2d)
class DepthwiseConv2d(nn.Conv2d):
    """``nn.Conv2d(channels, channels, ..., groups=channels)``, with the same state dict.

    It maps (N, channels, H, W) to (N, channels, H', W'), with one filter for each channel.

    Args:
        channels: width of the input and the output.
        kernel_size, stride, padding, dilation, bias, device, dtype: as in `nn.Conv2d`.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int | tuple[int, int] = 3,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            channels,
            channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups=channels,
            bias=bias,
            device=device,
            dtype=dtype,
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_mode != "zeros":
            return super().forward(input)
        if prepared_of(self):  # a frozen layer, whose weight autocast need not cast at each call
            return fusion.run_conv(self, input)
        return depthwise_conv2d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation
        )
