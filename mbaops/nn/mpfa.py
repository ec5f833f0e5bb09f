"""Multiple path feature aggregation, the head of MPFANet (Jeon and Rhee, 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mbaops import fusion
from mbaops.errors import InputError
from mbaops.fusion.fold import fold_norms
from mbaops.nn._fused import mpfa as fused
from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.ops.checks import check_operand
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.pyramid_avg_pool import pyramid_avg_pool
from mbaops.ops.resize_concat import resize_concat
from mbaops.reference.activation import RELU6

_EXPANSION = 6


class InvertedResidual(nn.Module):
    """A 1x1 and a norm that narrow the input, then MobileNetV2's block with a dilated depthwise."""

    def __init__(self, in_channels: int, width: int, rate: int) -> None:
        super().__init__()
        hidden = _EXPANSION * width
        self.reduce = DenseConv2d(in_channels, width, 1, bias=False)
        self.reduce_norm = nn.BatchNorm2d(width)
        self.expand = DenseConv2d(width, hidden, 1, bias=False)
        self.expand_norm = nn.BatchNorm2d(hidden)
        self.depthwise = DepthwiseConv2d(hidden, 3, padding=rate, dilation=rate, bias=False)
        self.depthwise_norm = nn.BatchNorm2d(hidden)
        self.project = DenseConv2d(hidden, width, 1, bias=False)
        self.project_norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.refine(fusion.run([self.reduce, self.reduce_norm], x))

    def refine(self, x: Tensor) -> Tensor:
        """MobileNetV2's block, on the narrowed input."""
        expand = self.expand, self.expand_norm, RELU6
        depthwise = self.depthwise, self.depthwise_norm, RELU6
        return fusion.run([*expand, *depthwise, self.project, self.project_norm, fusion.Add(x)], x)

    def fold(self) -> None:
        for name in ("reduce", "expand", "depthwise", "project"):
            fold_norms(self, [name, f"{name}_norm"])


class MPFA(nn.Module):
    """Multiple path feature aggregation (MPFA): four paths of `width / 4` channels, joined.

    It maps (N, in_channels, H, W) to (N, width, H, W).

    In order: dilated 3x3 convolutions, inverted residuals, average pools, and a 1x1 projection.
    The first three split their channels evenly among their branches.

    Args:
        in_channels: width of the input.
        width: width of the output; the paper tries 128, 256 and 512.
        rates: dilations of the first path.
        residual_rates: dilations of the inverted residuals.
        windows: size and stride of each pool. Partial windows average their real pixels.
    """

    def __init__(
        self,
        in_channels: int,
        width: int = 512,
        rates: Sequence[int] = (6, 8, 16, 24),
        residual_rates: Sequence[int] = (1, 2, 4, 8),
        windows: Sequence[int] = (7, 9, 11, 15),
    ) -> None:
        super().__init__()
        paths = {"rates": rates, "residual_rates": residual_rates, "windows": windows}
        for name, values in paths.items():
            if not values or min(values) < 1:
                raise InputError(f"MPFA: {name} must be positive integers, got {list(values)}")
            if width < 1 or width % (4 * len(values)):
                raise InputError(
                    f"MPFA: width must be a positive multiple of {4 * len(values)}, got {width}"
                )
        self.in_channels, self.out_channels = in_channels, width
        self.windows = tuple(windows)
        path = width // 4
        self.atrous = nn.ModuleList(
            ConvBlock(in_channels, path // len(rates), 3, rate) for rate in rates
        )
        self.residuals = nn.ModuleList(
            InvertedResidual(in_channels, path // len(residual_rates), rate)
            for rate in residual_rates
        )
        self.pools = nn.ModuleList(ConvBlock(in_channels, path // len(windows)) for _ in windows)
        self.projection = ConvBlock(in_channels, path)

    def forward(self, x: Tensor) -> Tensor:
        check_operand("MPFA", "x", x, ("N", self.in_channels, "H", "W"), x)
        features = to_nhwc(x)
        if (out := fused.mpfa(self, features)) is None:
            residuals = [block(features) for block in self.residuals]
            out = self.aggregate(features, residuals, self.projection(features))
        return in_layout_of(x, out)

    def aggregate(self, x: Tensor, residuals: Sequence[Tensor], projected: Tensor) -> Tensor:
        """Joins the four paths, given the two that begin with a 1x1 convolution of `x`."""
        atrous = [branch(x) for branch in self.atrous]
        grids = zip(self.pools, pyramid_avg_pool(x, self.windows), strict=True)
        pooled = resize_concat([pool(grid) for pool, grid in grids], x.shape[2:])
        return torch.cat([to_nhwc(out) for out in (*atrous, *residuals, pooled, projected)], 1)
