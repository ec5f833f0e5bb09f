"""The efficient spatial pyramid block of ESPNet (Mehta et al., 2018)."""

from collections import OrderedDict
from itertools import accumulate

import torch
from torch import Tensor, nn

from mbaops.nn._fused import esp as fused
from mbaops.nn.norm_act import norm_act
from mbaops.nn.prelu_layers import NORM_EPS
from mbaops.ops.checks import check_operand
from mbaops.ops.layout import in_layout_of
from mbaops.reference.esp_pyramid import RATES


class ESP(nn.Module):
    """ESPNet's efficient spatial pyramid (ESP) of dilated convolutions.

    It reduces to a fifth of the width, and applies five dilated 3x3 arms, running sums, BatchNorm
    and PReLU. It maps (N, in_channels, H, W) to (N, out_channels, H / stride, W / stride), with
    the sides rounded up.

    The output is `cat([a1, a2, a2+a4, a2+a4+a8, a2+a4+a8+a16])`, where `ad` is the arm of dilation
    d. The first arm takes the channels left over when `out_channels` does not divide by five.

    Args:
        in_channels: width of the input.
        out_channels: width of the output, at least 5. By default that of the input.
        stride: 1 reduces with a 1x1 convolution; 2 halves the map with a 3x3 one.
        residual: add the input before the norm. By default wherever the shapes allow it.
        separable: make each arm a depthwise 3x3 and a 1x1, as in the improved ESPNet.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        stride: int = 1,
        residual: bool | None = None,
        separable: bool = False,
    ) -> None:
        super().__init__()
        out_channels = in_channels if out_channels is None else out_channels
        if out_channels < len(RATES):
            raise ValueError(f"ESP: out_channels must be at least 5, got {out_channels}")
        if stride not in (1, 2):
            raise ValueError(f"ESP: stride must be 1 or 2, got {stride}")
        keeps_shape = stride == 1 and in_channels == out_channels
        if residual and not keeps_shape:
            raise ValueError(
                "ESP: residual needs stride 1 and equal widths, got "
                f"stride {stride} and {in_channels} to {out_channels} channels"
            )
        self.residual = keeps_shape if residual is None else residual
        self.separable = separable
        self.in_channels, self.out_channels = in_channels, out_channels

        width = out_channels // len(RATES)
        kernel_size = 1 if stride == 1 else 3
        self.reduce = nn.Conv2d(
            in_channels, width, kernel_size, stride, kernel_size // 2, bias=False
        )
        self.arms = nn.ModuleList(
            _arm(width, out_channels - 4 * width if rate == 1 else width, rate, separable)
            for rate in RATES
        )
        self.norm = nn.BatchNorm2d(out_channels, eps=NORM_EPS)
        self.act = nn.PReLU(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        check_operand("ESP", "x", x, ("N", self.in_channels, "H", "W"), x)
        if (out := fused.block(self, x)) is not None:
            return out
        reduced = self.reduce(x)
        first, *others = [arm(reduced) for arm in self.arms]
        merged = torch.cat([first, *accumulate(others)], 1)
        if self.residual:
            merged = merged + x.to(merged.dtype)
        return in_layout_of(x, norm_act(merged, self.norm, self.act))

    def fold(self) -> None:
        """For `freeze`: keeps only the weights of the arms."""
        self.arms = fused.frozen_arms(self)  # type: ignore[assignment]


class ESPStage(nn.Sequential):
    """Residual `ESP` blocks in a row. On the CPU they train as one step of autograd."""

    def forward(self, input: Tensor) -> Tensor:
        if (out := fused.stage(self, input)) is not None:
            return out
        return super().forward(input)


def _arm(in_channels: int, out_channels: int, rate: int, separable: bool) -> nn.Module:
    if not separable:
        return nn.Conv2d(in_channels, out_channels, 3, padding=rate, dilation=rate, bias=False)
    depthwise = nn.Conv2d(
        in_channels, in_channels, 3, padding=rate, dilation=rate, groups=in_channels, bias=False
    )
    pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    return nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=pointwise))
