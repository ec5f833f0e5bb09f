"""The efficient spatial pyramid block of ESPNet (Mehta et al., 2018)."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.nn.norm_act import FEW_VALUES, fuses, norm_act, tail_of
from mbaops.nn.plain import is_plain, is_pointwise
from mbaops.nn.prelu_layers import NORM_EPS, convolve, is_narrow_conv, to_planar
from mbaops.ops import dispatch
from mbaops.ops import norm_act as fused
from mbaops.ops.channels_last import in_layout_of
from mbaops.ops.checks import check_operand
from mbaops.ops.esp_chain import Block, esp_chain
from mbaops.ops.esp_pyramid import esp_pyramid, has_kernel, raw_forward, stock_wins
from mbaops.ops.narrow_conv import fuses_tail, has_raw_ops, narrow_conv2d
from mbaops.reference.esp_pyramid import RATES, merge_arms
from mbaops.reference.esp_pyramid import esp_pyramid as reference_pyramid
from mbaops.reference.narrow_conv import narrow_conv2d as reference_conv
from mbaops.reference.norm_act import NormAct
from mbaops.reference.norm_act import norm_act as reference_norm_act


class ESP(nn.Module):
    """Reduce to a fifth of the width, five dilated 3x3 arms, running sums, BatchNorm, PReLU.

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
        if self._runs_stock_convolutions(x):
            return in_layout_of(x, self._with_stock_convolutions(*dispatch.autocast(x)))
        planar = to_planar(x)
        inputs = [planar]
        reduced = convolve(self.reduce, inputs, relay=self.residual)
        residual = inputs[0] if self.residual else None
        norm, act, weights = self.norm, self.act, self._arm_weights()
        if weights is None:
            out = norm_act(merge_arms([arm(reduced) for arm in self.arms], residual), norm, act)
        elif fuses(norm, act):
            n, _, h, w = reduced.shape
            tail = tail_of(norm, act, (n, self.out_channels, h, w))
            out = esp_pyramid(reduced, *weights, residual, tail)
        else:
            out = norm_act(esp_pyramid(reduced, *weights, residual), norm, act)
        return out if planar is x else in_layout_of(x, out)

    def frozen(self) -> nn.Module:
        weights, norm, act = self._arm_weights(), self.norm, self.act
        plain = is_plain(self, ESP) and is_narrow_conv(self.reduce) and self.reduce.bias is None
        if weights is None or not (plain and fuses(norm, act)) or norm.training:
            return self
        tail = tail_of(norm, act, (1, self.out_channels, 1, 1))
        if not fuses_tail(tail):
            return self
        return FrozenESP(self.reduce, [*weights[0], *weights[1]], tail, self.residual)

    def _runs_stock_convolutions(self, x: Tensor) -> bool:
        reduce = self.reduce
        if self.separable or not is_plain(reduce, nn.Conv2d):
            return False
        takes_x = x.dtype == reduce.weight.dtype or torch.is_autocast_enabled("cpu")
        return takes_x and stock_wins(x, reduce.out_channels, reduce.stride[1])

    def _with_stock_convolutions(self, x: Tensor) -> Tensor:
        reduced, norm, act = self.reduce(x), self.norm, self.act
        merged = merge_arms([arm(reduced) for arm in self.arms], x if self.residual else None)
        if merged.numel() < FEW_VALUES and fuses(norm, act):
            return reference_norm_act(merged, tail_of(norm, act, merged.shape))
        return norm_act(merged, norm, act)

    def _arm_weights(self) -> tuple[list[Tensor], list[Tensor]] | None:
        """The dense or 1x1 weights, and the depthwise ones; None if an arm was altered."""
        weights, depthwise = [], []
        arms: Any = self.arms
        width = self.out_channels // len(RATES)
        for arm, rate in zip(arms, RATES, strict=True):
            if self.separable:
                if not is_plain(arm, nn.Sequential) or len(arm) != 2:
                    return None
                spatial, arm = arm
                if not _is_arm(spatial, 3, rate, width):
                    return None
                depthwise.append(spatial.weight)
            if not (_is_arm(arm, 1, 1) if self.separable else _is_arm(arm, 3, rate)):
                return None
            weights.append(arm.weight)
        return weights, depthwise


class ESPStage(nn.Sequential):
    """Residual `ESP` blocks in a row. On the CPU they train as one step of autograd."""

    def forward(self, input: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and len(self) and has_raw_ops(input)):
            return super().forward(input)
        (x,) = dispatch.autocast(input)
        found: list[Any] = [_chained_weights(block, x) for block in self]
        if not all(found) or not (x.requires_grad or found[0][0].requires_grad):
            return super().forward(input)
        layers: Any = self
        blocks = [
            Block(reduce, arms, tail_of(layer.norm, layer.act, x.shape))
            for layer, (reduce, arms) in zip(layers, found, strict=True)
        ]
        return in_layout_of(x, esp_chain(x.contiguous(), blocks))


def _chained_weights(block: Any, x: Tensor) -> tuple[Tensor, list[Tensor]] | None:
    """The 1x1's weight and the arms'; None unless `block` is residual, as built, and fits `x`."""
    if not (is_plain(block, ESP) and block.residual and is_plain(block.act, nn.PReLU)):
        return None
    if x.dim() != 4 or not fuses(block.norm, None) or block._runs_stock_convolutions(x):
        return None
    reduce, arms = block.reduce, block._arm_weights()
    if not (arms and is_plain(reduce, nn.Conv2d) and is_pointwise(reduce) and reduce.bias is None):
        return None
    weight, dtypes = reduce.weight, (x.dtype, dispatch.accumulator(x.dtype))
    fits = x.shape[1] == weight.shape[1] and x.numel() > x.shape[1]
    return (weight, arms[0] + arms[1]) if fits and weight.dtype in dtypes else None


class FrozenESP(nn.Module):
    """`ESP` for inference. It checks its input alone, since checks can outlast the kernels."""

    def __init__(
        self, reduce: nn.Conv2d, weights: list[Tensor], tail: NormAct, residual: bool
    ) -> None:
        super().__init__()
        self.stride, self.padding = reduce.stride[0], int(reduce.padding[0])
        self.eps, self.activation, self.residual = tail.eps, tail.activation, residual
        self.names = ["reduce", *NormAct._fields[:5], *(f"arm_{i}" for i in range(len(weights)))]
        for name, tensor in zip(self.names, [reduce.weight, *tail[:5], *weights], strict=True):
            kept = None if tensor is None else nn.Parameter(tensor.contiguous(), False)
            self.register_parameter(name, kept)

    def forward(self, x: Tensor) -> Tensor:
        tensors = [getattr(self, name) for name in self.names]
        reduce, mean, variance, weight, bias, slope, *weights = tensors
        tail = NormAct(mean, variance, weight, bias, slope, self.eps, self.activation)
        check_operand("ESP", "x", x, ("N", reduce.shape[1], "H", "W"), x)
        if len(weights) == len(RATES) and stock_wins(x, len(reduce), self.stride):
            (x,) = dispatch.autocast(x)
            reduced = reference_conv(x, reduce, self.stride, self.padding)
            merged = reference_pyramid(reduced, weights, (), x if self.residual else None)
            return in_layout_of(x, fused.norm_act(merged, tail))
        planar = to_planar(x)
        reduced = narrow_conv2d(planar, reduce, self.stride, self.padding)
        residual = planar if self.residual else None
        unchanged = reduced.dtype == x.dtype and not reduced.requires_grad
        if unchanged and has_kernel(reduced):
            out = raw_forward(reduced, weights, residual, *fused.kernel_arguments(tail))
        else:
            out = esp_pyramid(reduced, weights[: len(RATES)], weights[len(RATES) :], residual, tail)
        return out if planar is x else in_layout_of(x, out)


def _is_arm(conv: nn.Module, size: int, rate: int, groups: int = 1) -> bool:
    if not is_plain(conv, nn.Conv2d) or conv.bias is not None or conv.padding_mode != "zeros":
        return False
    padding = rate if size == 3 else 0
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    return geometry == ((size, size), (1, 1), (padding, padding), (rate, rate), groups)


def _arm(in_channels: int, out_channels: int, rate: int, separable: bool) -> nn.Module:
    if not separable:
        return nn.Conv2d(in_channels, out_channels, 3, padding=rate, dilation=rate, bias=False)
    depthwise = nn.Conv2d(
        in_channels, in_channels, 3, padding=rate, dilation=rate, groups=in_channels, bias=False
    )
    pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    return nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=pointwise))
