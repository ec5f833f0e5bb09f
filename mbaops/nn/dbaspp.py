"""DB-ASPP, the context module of the improved ESPNet (Jin et al., 2021)."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mbaops.nn._fused import dbaspp as fused
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.gridding import GriddingWarning, gridding_report
from mbaops.nn.prelu_layers import ConvPReLU
from mbaops.ops.checks import check_operand
from mbaops.ops.layout import in_layout_of
from mbaops.ops.pyramid_max_pool import pyramid_max_pool
from mbaops.ops.resize import resize


class AtrousLayer(nn.Module):
    """1x1 and PReLU on the concatenated inputs, then a dilated depthwise 3x3, 1x1 and PReLU."""

    def __init__(self, in_channels: int, width: int, rate: int, norm: bool) -> None:
        super().__init__()
        self.reduce = _pointwise(in_channels, width, norm)
        self.depthwise = DepthwiseConv2d(width, 3, padding=rate, dilation=rate, bias=False)
        self.project = _pointwise(width, width, norm)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.project(self.depthwise(self.reduce(*parts)))


class DBASPP(nn.Module):
    """Atrous spatial pyramid pooling with its BatchNorm deleted (DB-ASPP).

    It has densely linked dilated layers beside a max-pooling pyramid, and maps
    (N, in_channels, H, W) to (N, out_channels, H, W).

    The output concatenates the input, each layer and each pooled grid resized to the input:
    `out_channels` in all, three times `in_channels` by default.

    Args:
        in_channels: width of the input.
        rates: dilation of each layer. Linked layers whose rates break the rule of hybrid dilated
            convolution (HDC) raise a `GriddingWarning`.
        bins: side of each pooled grid.
        width: channels of each layer and grid. By default a quarter of the input's.
        dense: each layer reads the input and all earlier layers; otherwise the input alone.
        norm: BatchNorm before each PReLU, in place of the biases.
    """

    def __init__(
        self,
        in_channels: int,
        rates: Sequence[int] = (1, 2, 5, 9),
        bins: Sequence[int] = (1, 2, 3, 6),
        width: int | None = None,
        dense: bool = True,
        norm: bool = False,
    ) -> None:
        super().__init__()
        width = max(in_channels // 4, 1) if width is None else width
        if not rates or min(width, *rates, *bins) < 1:
            raise ValueError(
                "DBASPP: needs at least one rate, and positive rates, bins and width, got "
                f"rates={tuple(rates)}, bins={tuple(bins)}, width={width}"
            )
        if dense and (report := gridding_report(rates)):
            warnings.warn(f"DBASPP: {report}", GriddingWarning, stacklevel=2)
        self.rates = tuple(rates)
        self.bins = tuple(bins)
        self.dense = dense
        self.in_channels = in_channels
        self.out_channels = in_channels + width * (len(rates) + len(bins))
        self.layers = nn.ModuleList(
            AtrousLayer(in_channels + (index * width if dense else 0), width, rate, norm)
            for index, rate in enumerate(rates)
        )
        self.pools = nn.ModuleList(_pointwise(in_channels, width, norm) for _ in bins)

    def forward(self, x: Tensor) -> Tensor:
        check_operand("DBASPP", "x", x, ("N", self.in_channels, "H", "W"), x)
        if (out := fused.dbaspp(self, x)) is not None:
            return out
        resized = [resize(grid, x.shape[2:]) for grid in self.grids(x)]
        return in_layout_of(x, torch.cat(self.maps(x) + resized, 1))

    def maps(self, x: Tensor) -> list[Tensor]:
        """The input, and the output of each atrous layer."""
        maps = [x]
        for layer in self.layers:
            maps.append(layer(*maps) if self.dense else layer(x))
        return maps

    def grids(self, x: Tensor) -> list[Tensor]:
        """The pooled branches, before they are resized."""
        pooled = zip(self.pools, pyramid_max_pool(x, self.bins), strict=True)
        return [pool(grid) for pool, grid in pooled]

    def project(self, x: Tensor, conv: nn.Conv2d) -> Tensor:
        """`conv(self(x))`, which for a 1x1 without a bias never builds this module's output."""
        check_operand("DBASPP", "x", x, ("N", self.in_channels, "H", "W"), x)
        if (out := fused.dbaspp(self, x, conv)) is not None:
            return out
        return conv(self(x))


def _pointwise(in_channels: int, out_channels: int, norm: bool) -> ConvPReLU:
    return ConvPReLU(nn.Conv2d(in_channels, out_channels, 1, bias=not norm), norm)
