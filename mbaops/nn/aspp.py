"""Atrous spatial pyramid pooling: DeepLab's ASPP, and the multi-branch MASPP and MBA-ASPP."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.nn.aggregators import AggregatorName, ConvAggregator, create_aggregator
from mbaops.nn.cap import CAPConcat
from mbaops.nn.conv_block import ConvBlock, init_kaiming
from mbaops.nn.dense_conv import is_plain_pointwise
from mbaops.nn.global_pooling import CARAFEPooling, GlobalPooling, Pooling
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB
from mbaops.nn.plain import is_plain
from mbaops.nn.pooling_transformer import PoolingTransformer
from mbaops.ops.channels_last import in_layout_of, runs_fused, to_channels_last
from mbaops.ops.checks import check_operand
from mbaops.ops.linear import linear
from mbaops.ops.widening import compute_dtype, pixel_count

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
        if runs_fused(x) and self._entry_is_plain() and not _is_few_pixels(x):
            return in_layout_of(x, self.aggregator.refine(self._merge(to_channels_last(x))))
        outputs = [in_layout_of(x, branch(x)) for branch in self.branches]
        return self.aggregator(torch.cat(outputs, 1) if self.caps is None else self.caps(outputs))

    def frozen(self) -> nn.Module:
        if self.caps is not None and self._entry_is_plain():
            weight = self._branch_weights().flatten(1)[..., None, None]
            self.aggregator.entry.weight, self.caps = nn.Parameter(weight), None
        return self

    def _entry_is_plain(self) -> bool:
        """Whether the CAPs and the aggregator's first convolution may go uncalled."""
        return (
            (self.caps is None or is_plain(self.caps, CAPConcat))
            and is_plain(self.aggregator, ConvAggregator, MRB, OMRB)
            and is_plain_pointwise(self.aggregator.entry)
        )

    def _branch_weights(self) -> Tensor:
        """The aggregator's first weight with the CAP scales folded in: (out, branch, channel)."""
        weights = self.aggregator.entry.weight.flatten(1).unflatten(1, (len(self.branches), -1))
        return weights if self.caps is None else weights * self.caps.scales()[:, None]

    def _merge(self, x: Tensor) -> Tensor:
        """The aggregator's 1x1 convolution of the concatenation, as a sum over the branches."""
        masks, vectors, others = [], [], []
        for branch, weight in zip(self.branches, self._branch_weights().unbind(1), strict=True):
            if isinstance(branch, GlobalPooling) and branch.has_factors():
                vector, mask = branch.factors(x)
                masks.append(mask.flatten(1))
                vectors.append(linear(vector, weight))
            else:
                others.append((branch, weight))
        total = None
        if masks:
            total = torch.stack(masks, 2) @ torch.stack(vectors, 1)
            total = total.unflatten(1, x.shape[2:])
        bias = self.aggregator.entry.bias
        for branch, weight in others:
            total = linear(branch(x).permute(0, 2, 3, 1), weight, bias, total)
            bias = None
        assert total is not None
        return total.permute(0, 3, 1, 2)


class ASPP(Pyramid):
    """DeepLabV3's pyramid: a 1x1 convolution, a dilated 3x3 for each rate, and image pooling.

    Gives `out_channels` at the input's size. `caps` and `aggregator` add the parts of MBA-ASPP.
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
    """Ten branches: 1x1, three atrous, three CARAFE poolings, three pooling transformers.

    Gives `out_channels` at the input's size. `branches` picks among the last six, which keep their
    order. `pool_size` is the kernel size of `carafe_conv`, and `transformer_channels` the width of
    the transformers' 8 heads together.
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
    """`MASPP` with CAPs on its branches and an OMRB to merge them."""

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


def _is_few_pixels(x: Tensor) -> bool:
    """There a product for each branch costs more than the concatenation, most so in oneDNN."""
    return x.is_cpu and pixel_count(x) <= (2048 if compute_dtype(x).itemsize == 2 else 64)


def _conv_branches(in_channels: int, out_channels: int, rates: Sequence[int]) -> list[nn.Module]:
    if any(rate < 1 for rate in rates):
        raise InputError(f"rates must be at least 1, got {list(rates)}")
    branches: list[nn.Module] = [ConvBlock(in_channels, out_channels)]
    branches += [ConvBlock(in_channels, out_channels, 3, rate) for rate in rates]
    for branch in branches:
        init_kaiming(branch)
    return branches
