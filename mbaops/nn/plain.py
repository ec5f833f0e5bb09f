"""Whether a layer is as it was built, so that a kernel may read its weights and not call it.

Users hook, prune, parametrise, wrap and replace layers. Such a layer has to be called.
"""

from typing import Any

from torch import nn


def stock_type(module: nn.Module | None) -> type:
    """The class of `module`, or the one that it had before `mbaops.patch`."""
    return getattr(type(module), "unpatched_class", type(module))


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain(module: Any, *types: type) -> bool:
    """Whether `module` is exactly one of `types`, and nothing observes its calls."""
    return stock_type(module) in types and not is_observed(module)


def is_pointwise(conv: Any) -> bool:
    """Whether a convolution is a matrix product at each pixel."""
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def is_depthwise(conv: Any) -> bool:
    """Whether a convolution has one filter for each channel."""
    return conv.groups == conv.in_channels == conv.out_channels


def is_same_3x3(conv: Any) -> bool:
    """Whether a convolution is an undilated 3x3 that keeps the size by padding with zeros."""
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros")
