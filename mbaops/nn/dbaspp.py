"""DB-ASPP, the context module of the improved ESPNet (Jin et al., 2021)."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.gridding import GriddingWarning, gridding_report
from mbaops.nn.plain import is_plain, is_pointwise
from mbaops.nn.prelu_layers import ConvPReLU, convolve, to_planar
from mbaops.ops.channels_last import in_layout_of, runs_fused
from mbaops.ops.checks import check_operand
from mbaops.ops.narrow_conv import narrow_conv2d
from mbaops.ops.pyramid_max_pool import pyramid_max_pool
from mbaops.ops.resize_grids import sum_of_resized


class AtrousLayer(nn.Module):
    """1x1 and PReLU on the concatenated inputs, then a dilated depthwise 3x3, 1x1 and PReLU."""

    def __init__(self, in_channels: int, width: int, rate: int, norm: bool) -> None:
        super().__init__()
        self.reduce = _pointwise(in_channels, width, norm)
        self.depthwise = DepthwiseConv2d(width, 3, padding=rate, dilation=rate, bias=False)
        self.project = _pointwise(width, width, norm)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.project(self.depthwise(self.reduce(*parts)))

    def relayed(self, parts: list[Tensor]) -> Tensor:
        """`self(*parts)`, for maps that later layers read too: see `narrow_conv2d`'s `relay`."""
        reduce = self.reduce
        reduced = convolve(reduce.conv, parts, reduce.norm, reduce.act, relay=True)
        return self.project(self.depthwise(reduced))


class DBASPP(nn.Module):
    """Densely linked atrous layers beside a max-pooling pyramid.

    The output concatenates the input, each layer and each pooled grid resized to the input:
    `out_channels` in all, three times `in_channels` by default.

    Args:
        in_channels: width of the input.
        rates: dilation of each layer. Linked layers whose rates break the HDC rule raise a
            `GriddingWarning`.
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

    def _branches(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The output before its concat: the full-size maps, and the grids before resizing."""
        check_operand("DBASPP", "x", x, ("N", self.in_channels, "H", "W"), x)
        x = to_planar(x)
        maps = [x]
        layer: Any
        for layer in self.layers:
            parts = maps[:] if self.dense else maps[:1]
            plain = is_plain(layer, AtrousLayer) and is_plain(layer.reduce, ConvPReLU)
            out = layer.relayed(parts) if plain else layer(*parts)
            maps = [*parts, *maps[len(parts) :], out]
        pooled = pyramid_max_pool(x, self.bins)
        return maps, [pool(grid) for pool, grid in zip(self.pools, pooled, strict=True)]

    def forward(self, x: Tensor) -> Tensor:
        maps, grids = self._branches(x)
        resized = [sum_of_resized([grid], x.shape[2:]) for grid in grids]
        return in_layout_of(x, torch.cat(maps + resized, 1))

    def project(self, x: Tensor, conv: nn.Conv2d) -> Tensor:
        """`conv(self(x))`. A bias-free 1x1 needs no concat, and reads the grids unresized."""
        pointwise = is_plain(conv, nn.Conv2d) and is_pointwise(conv) and conv.bias is None
        if not (pointwise and is_plain(self, DBASPP) and runs_fused(x)):
            return conv(self(x))
        maps, grids = self._branches(x)
        widths = [sum([part.shape[1] for part in maps]), *(grid.shape[1] for grid in grids)]
        of_maps, *of_grids = conv.weight.split(widths, 1)
        out = narrow_conv2d(maps, of_maps)
        scores = [narrow_conv2d(*pair) for pair in zip(grids, of_grids, strict=True)]
        return in_layout_of(x, out + sum_of_resized(scores, x.shape[2:]) if scores else out)


def _pointwise(in_channels: int, out_channels: int, norm: bool) -> ConvPReLU:
    return ConvPReLU(nn.Conv2d(in_channels, out_channels, 1, bias=not norm), norm)
