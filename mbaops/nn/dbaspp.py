"""DB-ASPP, the context module of the improved ESPNet (Jin et al., 2021)."""

import warnings
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.gridding import GriddingWarning, gridding_report
from mbaops.nn.norm_act import FEW_VALUES, fuses, norm_act, tail_of
from mbaops.nn.plain import is_plain, is_pointwise
from mbaops.nn.prelu_layers import ConvPReLU, to_planar
from mbaops.ops import dispatch
from mbaops.ops import norm_act as fused
from mbaops.ops.channels_last import in_layout_of, runs_fused, to_channels_last
from mbaops.ops.checks import check_operand
from mbaops.ops.linear import linear
from mbaops.ops.narrow_conv import has_raw_ops, narrow_conv2d
from mbaops.ops.narrow_fan import fan_out
from mbaops.ops.pyramid_max_pool import pyramid_max_pool
from mbaops.ops.resize import resize
from mbaops.ops.resize_grids import sum_of_resized
from mbaops.reference.activation import PRELU, activate
from mbaops.reference.norm_act import NormAct, concatenate
from mbaops.reference.pyramid_max_pool import pyramid_max_pool as reference_max_pool

# Below these a map is small. One in channels-last also saves two changes of layout.
_FEW_PIXELS, _FEW_INTERLEAVED_PIXELS = 600, 5000


class AtrousLayer(nn.Module):
    """1x1 and PReLU on the concatenated inputs, then a dilated depthwise 3x3, 1x1 and PReLU."""

    def __init__(self, in_channels: int, width: int, rate: int, norm: bool) -> None:
        super().__init__()
        self.reduce = _pointwise(in_channels, width, norm)
        self.depthwise = DepthwiseConv2d(width, 3, padding=rate, dilation=rate, bias=False)
        self.project = _pointwise(width, width, norm)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.project(self.depthwise(self.reduce(*parts)))

    def after_conv(self, x: Tensor) -> Tensor:
        """What follows the first convolution, given its result without the bias."""
        reduce = self.reduce
        if reduce.conv.bias is None:
            x = norm_act(x, reduce.norm, reduce.act)
        else:
            tail = tail_of(None, reduce.act, x.shape)._replace(bias=reduce.conv.bias)
            x = fused.norm_act(x, tail)
        return self.project(self.depthwise(x))

    def on_small(self, parts: list[Tensor]) -> Tensor:
        """`self(*parts)`, for channels-last maps of few pixels."""
        return _on_small(self.project, [self.depthwise(_on_small(self.reduce, parts))])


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

    def _maps(self, x: Tensor, score: Tensor | None = None) -> list[Tensor]:
        """The input and each layer's output, then any 1x1 with the weight `score` of them all.

        They are channels-last if they are small, and otherwise in NCHW.
        """
        check_operand("DBASPP", "x", x, ("N", self.in_channels, "H", "W"), x)
        small = _is_small(x)
        x = to_channels_last(x) if small else to_planar(x)
        if not small and self._trains_by_source(x):
            return self._maps_by_source(x, score)
        maps = [x]
        layer: Any
        for layer in self.layers:
            parts = maps if self.dense else maps[:1]
            plain = small and is_plain(layer, AtrousLayer)
            maps.append(layer.on_small(parts) if plain else layer(*parts))
        if score is not None:
            maps.append(
                _product(torch.cat(maps, 1), score) if small else narrow_conv2d(maps, score)
            )
        return maps

    def _trains_by_source(self, x: Tensor) -> bool:
        layers: Any = self.layers
        if not (dispatch.needs_grad(x) and has_raw_ops(x)):
            return False
        dtypes = (x.dtype, dispatch.accumulator(x.dtype))
        return all(
            is_plain(layer, AtrousLayer)
            and _is_plain_pointwise(reduce := layer.reduce)
            and reduce.conv.weight.dtype in dtypes
            and (reduce.conv.bias is None or (reduce.norm is None and fuses(None, reduce.act)))
            for layer in layers
        )

    def _maps_by_source(self, x: Tensor, score: Tensor | None) -> list[Tensor]:
        """`_maps`, where each map adds its share to all of its readers' sums at once."""
        layers: Any = self.layers
        unread = [layer.reduce.conv.weight for layer in layers] + ([] if score is None else [score])
        maps: list[Tensor] = []
        sums: list[Tensor] = []
        (x,), start = dispatch.autocast(x), 0
        for layer in [*layers, None]:
            # The readers that have columns for this map are the last ones.
            shares = [w[:, start : start + x.shape[1]] for w in unread if w.shape[1] > start]
            start += x.shape[1]
            if shares:
                x, *added = fan_out(x, shares, sums[-len(shares) :])
                sums[-len(shares) :] = added
            maps.append(x)
            if layer is not None:
                x, unread = layer.after_conv(sums.pop(0)), unread[1:]
        return maps + sums

    def _grids(self, x: Tensor) -> list[Tensor]:
        """The pooled branches, before they are resized."""
        pooled = (reference_max_pool if _is_small(x) else pyramid_max_pool)(x, self.bins)
        return [_on_small(pool, [grid]) for pool, grid in zip(self.pools, pooled, strict=True)]

    def forward(self, x: Tensor) -> Tensor:
        maps, size = self._maps(x), x.shape[2:]
        grids = self._grids(maps[0])
        if _is_small(x):
            maps += [resize(grid, size) for grid in grids]
        else:
            maps += [sum_of_resized([grid], size) for grid in grids]
        return in_layout_of(x, _joined(maps))

    def project(self, x: Tensor, conv: nn.Conv2d) -> Tensor:
        """`conv(self(x))`. A bias-free 1x1 needs no concat, and reads the grids unresized."""
        pointwise = is_plain(conv, nn.Conv2d) and is_pointwise(conv) and conv.bias is None
        if not (pointwise and is_plain(self, DBASPP) and runs_fused(x)):
            return conv(self(x))
        branch = (self.out_channels - self.in_channels) // (len(self.rates) + len(self.bins))
        width = self.in_channels + len(self.rates) * branch
        of_maps, of_grids = conv.weight.split([width, conv.in_channels - width], 1)
        source, out = itemgetter(0, -1)(self._maps(x, of_maps))
        if grids := self._grids(source):
            weights = of_grids.split([grid.shape[1] for grid in grids], 1)
            scores = [_product(*pair) for pair in zip(grids, weights, strict=True)]
            out = out + sum_of_resized(scores, x.shape[2:])
        return in_layout_of(x, out)


def _is_small(x: Tensor) -> bool:
    """Whether a map has too few pixels to fill the CPU kernels' vectors, which channels then do."""
    few = _FEW_INTERLEAVED_PIXELS if dispatch.is_channels_last(x) else _FEW_PIXELS
    return x.is_cpu and runs_fused(x) and bool(x.shape[2] * x.shape[3] < few)


def _joined(maps: list[Tensor]) -> Tensor:
    """`torch.cat`. A norm that does nothing writes it to memory that needs no page faults."""
    first = maps[0]
    large = first.is_cpu and runs_fused(first) and not _is_small(first)
    if large and not (dispatch.needs_grad(*maps) or torch.is_autocast_enabled("cpu")):
        return fused.norm_act(maps, NormAct())
    return torch.cat(maps, 1)


def _is_plain_pointwise(layer: Any) -> bool:
    return (
        is_plain(layer, ConvPReLU) and is_plain(layer.conv, nn.Conv2d) and is_pointwise(layer.conv)
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1x1 convolution as a matrix product, whose result is channels-last."""
    weight, bias = weight.flatten(1).to(x.dtype), None if bias is None else bias.to(x.dtype)
    return linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)


def _on_small(layer: Any, parts: Sequence[Tensor]) -> Tensor:
    """`layer(*parts)`, for a 1x1 `ConvPReLU` on maps of few pixels."""
    if not (_is_plain_pointwise(layer) and runs_fused(parts[0])):
        return layer(*parts)
    conv, norm, act = layer.conv, layer.norm, layer.act
    x = _product(concatenate(parts), conv.weight, conv.bias)
    if norm is None and x.numel() < FEW_VALUES and is_plain(act, nn.PReLU):
        return activate(x, PRELU, act.weight)
    return norm_act(x, norm, act)


def _pointwise(in_channels: int, out_channels: int, norm: bool) -> ConvPReLU:
    return ConvPReLU(nn.Conv2d(in_channels, out_channels, 1, bias=not norm), norm)
