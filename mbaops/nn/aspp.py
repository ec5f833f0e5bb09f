"""Atrous spatial pyramid pooling: DeepLab's ASPP, and the multi-branch MASPP and MBA-ASPP."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.nn._fused import aspp as fused
from mbaops.nn.aggregators import AggregatorName, create_aggregator
from mbaops.nn.cap import CAPConcat
from mbaops.nn.conv_block import ConvBlock, init_kaiming
from mbaops.nn.global_pooling import CARAFEPooling, GlobalPooling
from mbaops.nn.pooling_transformer import PoolingTransformer
from mbaops.ops.checks import check_operand
from mbaops.ops.layout import in_layout_of
from mbaops.reference.pooled_levels import Pooling

BranchName = Literal["carafe_avg", "carafe_max", "carafe_conv", "ppt_avg", "ppt_max", "ppt_conv"]
EXTRA_BRANCHES: tuple[BranchName, ...] = get_args(BranchName)


class Pyramid(nn.Module):
    """Parallel branches of equal width, concatenated (with CAPs or without) and aggregated."""

    def __init__(
        self,
        branches: Sequence[nn.Module],
        in_channels: int,
        branch_channels: int,
        out_channels: int,
        caps: bool,
        aggregator: str,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.branches = nn.ModuleList(branches)
        self.caps = CAPConcat(len(branches)) if caps else None
        self.aggregator = create_aggregator(
            aggregator, len(branches) * branch_channels, out_channels
        )
        init_kaiming(self.aggregator)

    def forward(self, x: Tensor) -> Tensor:
        check_operand(type(self).__name__, "x", x, ("N", self.in_channels, "H", "W"), x)
        if (out := fused.pyramid(self, x)) is not None:
            return out
        return in_layout_of(x, self.merge([in_layout_of(x, branch(x)) for branch in self.branches]))

    def merge(self, outputs: list[Tensor]) -> Tensor:
        """Concatenates and aggregates the branches' outputs."""
        return self.aggregator(torch.cat(outputs, 1) if self.caps is None else self.caps(outputs))

    def fold(self) -> None:
        if self.caps is not None and fused.has_plain_entry(self):
            weight = fused.branch_weights(self).flatten(1)[..., None, None]
            self.aggregator.entry.weight, self.caps = nn.Parameter(weight), None


class ASPP(Pyramid):
    """DeepLabV3's atrous spatial pyramid pooling: a 1x1, dilated 3x3s and image pooling, merged.

    It maps (N, in_channels, H, W) to (N, out_channels, H, W).

    Args:
        in_channels: width of the input.
        out_channels: width of the output.
        rates: dilation of each 3x3 branch.
        branch_channels: width of every branch.
        caps: scale the branches by cascaded adaptive parameters (`CAPConcat`).
        aggregator: what merges the branches: "conv" is a 1x1 convolution, "omrb" an overlap
            MobileNetV2 residual block (`OMRB`), and "mrb" and "overlap_cnn" the paper's ablations.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int = 256,
        rates: Sequence[int] = (6, 12, 18),
        branch_channels: int = 256,
        caps: bool = False,
        aggregator: AggregatorName = "conv",
    ) -> None:
        branches = _conv_branches(in_channels, branch_channels, rates)
        branches.append(GlobalPooling(in_channels, branch_channels))
        super().__init__(branches, in_channels, branch_channels, out_channels, caps, aggregator)


class MASPP(Pyramid):
    """Multi-branch atrous spatial pyramid pooling, with ten branches by default.

    They are a 1x1 convolution, three dilated 3x3s, three global poolings that are upsampled by
    content-aware reassembly of features (CARAFE), and three pyramid pooling transformers (PPT).
    It maps (N, in_channels, H, W) to (N, out_channels, H, W).

    Args:
        in_channels: width of the input.
        out_channels: width of the output.
        rates: dilation of each 3x3 branch.
        branch_channels: width of every branch.
        caps: scale the branches by cascaded adaptive parameters (`CAPConcat`).
        aggregator: what merges the branches: "conv" is a 1x1 convolution, "omrb" an overlap
            MobileNetV2 residual block (`OMRB`), and "mrb" and "overlap_cnn" the paper's ablations.
        branches: which of "carafe_avg", "carafe_max", "carafe_conv", "ppt_avg", "ppt_max" and
            "ppt_conv" to have. They keep this order.
        pool_size: kernel size of the pooling in "carafe_conv".
        transformer_channels: width of each pooling transformer's 8 heads together.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int = 256,
        rates: Sequence[int] = (2, 4, 8),
        branch_channels: int = 256,
        caps: bool = False,
        aggregator: AggregatorName = "conv",
        branches: Sequence[BranchName] = EXTRA_BRANCHES,
        pool_size: int = 33,
        transformer_channels: int = 512,
    ) -> None:
        if isinstance(branches, str) or not set(branches) <= set(EXTRA_BRANCHES):
            raise InputError(
                f"branches must be a list drawn from {', '.join(EXTRA_BRANCHES)}; got {branches!r}"
            )
        modules = _conv_branches(in_channels, branch_channels, rates)
        for pooling in get_args(Pooling):
            if f"carafe_{pooling}" in branches:
                modules.append(CARAFEPooling(in_channels, branch_channels, pooling, pool_size))
        for pooling in get_args(Pooling):
            if f"ppt_{pooling}" in branches:
                modules.append(
                    PoolingTransformer(in_channels, branch_channels, pooling, transformer_channels)
                )
        super().__init__(modules, in_channels, branch_channels, out_channels, caps, aggregator)


class MBAASPP(MASPP):
    """Multi-branch aggregation atrous spatial pyramid pooling (MBA-ASPP).

    It is `MASPP` with `caps` and the "omrb" aggregator as defaults.
    It maps (N, in_channels, H, W) to (N, out_channels, H, W).

    Args:
        in_channels: width of the input.
        out_channels: width of the output.
        rates: dilation of each 3x3 branch.
        branch_channels: width of every branch.
        caps: scale the branches by cascaded adaptive parameters (`CAPConcat`).
        aggregator: what merges the branches: "conv" is a 1x1 convolution, "omrb" an overlap
            MobileNetV2 residual block (`OMRB`), and "mrb" and "overlap_cnn" the paper's ablations.
        branches: which of "carafe_avg", "carafe_max", "carafe_conv", "ppt_avg", "ppt_max" and
            "ppt_conv" to have. They keep this order.
        pool_size: kernel size of the pooling in "carafe_conv".
        transformer_channels: width of each pooling transformer's 8 heads together.

    Example::

        out = MBAASPP(512)(torch.randn(2, 512, 33, 33))  # (2, 256, 33, 33)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int = 256,
        rates: Sequence[int] = (2, 4, 8),
        branch_channels: int = 256,
        caps: bool = True,
        aggregator: AggregatorName = "omrb",
        branches: Sequence[BranchName] = EXTRA_BRANCHES,
        pool_size: int = 33,
        transformer_channels: int = 512,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            rates,
            branch_channels,
            caps,
            aggregator,
            branches,
            pool_size,
            transformer_channels,
        )


def _conv_branches(in_channels: int, out_channels: int, rates: Sequence[int]) -> list[nn.Module]:
    if any(rate < 1 for rate in rates):
        raise InputError(f"rates must be at least 1, got {list(rates)}")
    branches: list[nn.Module] = [ConvBlock(in_channels, out_channels)]
    branches += [ConvBlock(in_channels, out_channels, 3, rate) for rate in rates]
    for branch in branches:
        init_kaiming(branch)
    return branches
