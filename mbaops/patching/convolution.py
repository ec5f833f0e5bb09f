"""Depthwise and dense convolutions."""

from typing import cast

import torch
from torch import Tensor, nn

from mbaops.nn.plain import is_depthwise
from mbaops.ops.channels_last import to_channels_last
from mbaops.ops.dense_conv import dense_conv2d, may_beat_stock, product_wins
from mbaops.ops.depthwise import depthwise_activated
from mbaops.ops.widening import compute_dtype, pixel_count, widening_wins
from mbaops.patching.base import (
    Patch,
    Unsuitable,
    require_methods_of,
    require_plain_weight,
    runs_on_kernels,
)
from mbaops.reference.activation import NONE, RELU


class PatchedConv2d(Patch, nn.Conv2d):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.Conv2d):
            return None
        require_methods_of(nn.Conv2d, module, "forward", "_conv_forward")
        require_plain_weight(module)
        if module.padding_mode != "zeros":
            raise Unsuitable(f"padding mode {module.padding_mode!r}")
        if module.groups > 1 and is_depthwise(module):
            return "depthwise convolution"
        if module.groups > 1:
            raise Unsuitable("grouped, but not one filter for each channel")
        if _dense_padding(module) is None or not may_beat_stock(module.weight.shape, module.stride):
            raise Unsuitable("stock PyTorch is as fast at this kernel size, stride and width")
        return "dense {}x{} convolution, on the CPU".format(*module.kernel_size)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if runs_on_kernels(input) and has_kernel(self, input):
            return convolve(self, input, weight, bias)
        return super()._conv_forward(input, weight, bias)


def has_kernel(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether `convolve` takes this layer and input, and may be faster than stock PyTorch."""
    if conv.padding_mode != "zeros":
        return False
    if conv.groups > 1 or not x.is_cpu:
        return conv.groups > 1 and is_depthwise(conv)
    if _dense_padding(conv) is None:
        return False
    weight, is_fp32 = conv.weight, compute_dtype(x) == torch.float32
    if conv.kernel_size != (1, 1):
        return is_fp32 or widening_wins(x, weight)
    # In a half type only a large weight repays the checks before its product.
    repays = is_fp32 or weight.numel() >= 1 << 17
    if repays and product_wins(x, pixel_count(x), conv.out_channels, _sets_layout(weight)):
        return True
    return not is_fp32 and widening_wins(x, weight)


def convolve(
    conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None, activation: int = NONE
) -> Tensor:
    """`conv` with the given weight and bias, and then an activation (if dense, only ReLU)."""
    if _sets_layout(conv.weight):
        x = to_channels_last(x)
    if conv.groups > 1:
        return depthwise_activated(
            x, weight, bias, conv.stride, conv.padding, conv.dilation, activation
        )
    padding = cast(tuple[int, int], _dense_padding(conv))
    return dense_conv2d(
        x, weight, bias, conv.stride, padding, conv.dilation, relu=activation == RELU
    )


def _sets_layout(weight: Tensor) -> bool:
    """PyTorch's convolutions answer in channels-last if either operand has that format."""
    return weight.stride(1) == 1 and weight.stride(3) > 1


def _dense_padding(conv: nn.Conv2d) -> tuple[int, ...] | None:
    """The padding in numbers; None where "same" pads one side more than the other."""
    if not isinstance(conv.padding, str):
        return conv.padding
    left, right, top, bottom = conv._reversed_padding_repeated_twice
    return (top, left) if (top, left) == (bottom, right) else None
