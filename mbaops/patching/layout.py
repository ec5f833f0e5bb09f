"""Runs a frozen mobile network in NHWC although its caller works in NCHW."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mbaops.fusion.eligibility import is_depthwise, is_map
from mbaops.ops.layout import is_nhwc, to_nchw, to_nhwc
from mbaops.patching.swap import is_ours
from mbaops.patching.tape import map_leaves
from mbaops.selection.defaults.mrb import is_float32_image


def gains_from_nhwc(network: nn.Module, x: Tensor) -> bool:
    """Our own networks choose their layouts themselves, and so does a caller with NHWC weights."""
    if not is_map(x) or is_nhwc(x) or is_ours(network) or not is_float32_image(x.shape, x.dtype):
        return False
    convs = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    is_mobile = any(conv.groups > 1 and is_depthwise(conv) for conv in convs)
    return is_mobile and not any(is_nhwc(conv.weight) for conv in convs)


def in_nhwc(method: Callable[[Tensor], Any], x: Tensor) -> Any:
    """``method(x)``, computed in NHWC and returned in NCHW."""
    return map_leaves(lambda out: to_nchw(out) if is_map(out) else out, method(to_nhwc(x)))
