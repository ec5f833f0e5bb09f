"""Multiple path feature aggregation, the head of MPFANet (Jeon and Rhee, 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.dense_conv import DenseConv2d, FrozenConv2d, is_plain_pointwise
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.freeze import can_fold, fold_norm, is_fixed_norm
from mbaops.nn.norm_act import norm_act
from mbaops.nn.plain import is_plain
from mbaops.ops.channels_last import in_layout_of, runs_fused, to_channels_last
from mbaops.ops.checks import check_operand
from mbaops.ops.dense_conv import dense_conv2d
from mbaops.ops.depthwise import depthwise_activated
from mbaops.ops.pyramid_avg_pool import pyramid_avg_pool
from mbaops.ops.resize import resize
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
        return self.refine(self.reduce(x))

    def refine(self, reduced: Tensor) -> Tensor:
        """Everything after the first convolution."""
        x = norm_act(reduced, self.reduce_norm)
        hidden = norm_act(self.expand(x), self.expand_norm, RELU6)
        hidden = norm_act(self.depthwise(hidden), self.depthwise_norm, RELU6)
        return norm_act(self.project(hidden), self.project_norm, residual=x)


def _folds(block: InvertedResidual) -> bool:
    """Whether `block` is as it was built, with statistics to fold into its convolutions."""
    return (
        is_plain(block, InvertedResidual)
        and _joins(block.reduce, block.reduce_norm)
        and can_fold(block.expand, block.expand_norm)
        and is_plain(block.depthwise, DepthwiseConv2d)
        and block.depthwise.padding_mode == "zeros"
        and is_fixed_norm(block.depthwise_norm)
        and can_fold(block.project, block.project_norm)
    )


def _joins(conv: nn.Module, norm: nn.Module) -> bool:
    return can_fold(conv, norm) and is_plain_pointwise(conv)


class FrozenBottleneck(nn.Module):
    """What follows an `InvertedResidual`'s first convolution and norm, for inference."""

    def __init__(self, block: InvertedResidual) -> None:
        super().__init__()
        self.expand = FrozenConv2d(fold_norm(block.expand, block.expand_norm))
        depthwise = fold_norm(block.depthwise, block.depthwise_norm)
        self.weight, self.bias = depthwise.weight, depthwise.bias
        self.geometry = (depthwise.stride, depthwise.padding, depthwise.dilation)
        self.project = FrozenConv2d(fold_norm(block.project, block.project_norm))

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.relu6(self.expand(x), inplace=True)
        hidden = depthwise_activated(hidden, self.weight, self.bias, *self.geometry, RELU6)
        return self.project(hidden, x)


class MPFA(nn.Module):
    """Four paths of `width / 4` channels on one map, concatenated.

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
        self.projection: nn.Module = ConvBlock(in_channels, path)
        self.entry: nn.Module | None = None  # set by `frozen`

    def forward(self, x: Tensor) -> Tensor:
        check_operand("MPFA", "x", x, ("N", self.in_channels, "H", "W"), x)
        features = to_channels_last(x)
        residuals, projected = self._pointwise_paths(features)
        outs = [*(branch(features) for branch in self.atrous), *residuals]
        for pool, grid in zip(self.pools, pyramid_avg_pool(features, self.windows), strict=True):
            outs.append(resize(pool(grid), x.shape[2:]))
        outs.append(projected)
        return in_layout_of(x, torch.cat([to_channels_last(out) for out in outs], 1))

    def frozen(self) -> nn.Module:
        """Joins the 1x1 convolutions that read the wide map, so that it is read once for all."""
        blocks: list[Any] = list(self.residuals)
        projection: Any = self.projection
        if self.entry is not None or not is_plain(projection, ConvBlock):
            return self
        if not (
            _joins(projection.conv, projection.norm) and all(_folds(block) for block in blocks)
        ):
            return self
        convs = [fold_norm(block.reduce, block.reduce_norm) for block in blocks]
        convs.append(fold_norm(projection.conv, projection.norm))
        joined = nn.Conv2d(self.in_channels, self.out_channels // 2, 1, device="meta")
        joined.weight = nn.Parameter(torch.cat([conv.weight for conv in convs]))
        joined.bias = nn.Parameter(torch.cat([c.bias for c in convs if c.bias is not None]))
        self.entry, self.projection = FrozenConv2d(joined), nn.ReLU()
        self.residuals = nn.ModuleList(FrozenBottleneck(block) for block in blocks)
        return self

    def _pointwise_paths(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """The inverted residuals, and the projection."""
        blocks: list[Any] = list(self.residuals)
        if self.entry is not None:
            reduced, projected = self.entry(x).chunk(2, 1)
            pairs = zip(blocks, reduced.chunk(len(blocks), 1), strict=True)
            outs = [block(to_channels_last(share)) for block, share in pairs]
            return outs, self.projection(projected)
        if not runs_fused(x) or not all(
            is_plain(block, InvertedResidual)
            and is_plain_pointwise(block.reduce)
            and block.reduce.bias is None
            for block in blocks
        ):
            return [block(x) for block in blocks], self.projection(x)
        reduced = dense_conv2d(x, torch.cat([block.reduce.weight for block in blocks]))
        pairs = zip(blocks, reduced.chunk(len(blocks), 1), strict=True)
        return [block.refine(share) for block, share in pairs], self.projection(x)
