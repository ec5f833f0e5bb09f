"""Dense layers on the CPU in types that the matrix kernels lack: widened to fp32, or left to stock.

Widened, a layer reads the weights that autocast would have rounded, and rounds only its result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.channels_last import in_layout_of, runs_fused, to_channels_last

_HALVES = (torch.bfloat16, torch.float16)

# Without oneDNN, stock's convolutions take tens of times as long in a half type as in fp32.
_WITHOUT_ONEDNN = tuple(
    dtype
    for dtype, name in zip(_HALVES, ("bf16", "fp16"), strict=True)
    if not torch.backends.mkldnn.is_available()
    or not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
)

# On few pixels, rounding and reordering a large weight outlasts multiplying by it in fp32.
_LARGE_WEIGHT, _FEW_PIXELS, _FEW_IN_TRAINING = 1 << 19, 24, 128
_WINOGRAD_TILE = 4


def pixel_count(x: Tensor) -> int:
    """The pixels of all the images in a map."""
    return x.shape[0] * x.shape[2] * x.shape[3]


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a convolution of the CPU tensor ``x``."""
    casts = x.dtype != torch.float64 and torch.is_autocast_enabled("cpu")
    return torch.get_autocast_dtype("cpu") if casts else x.dtype


def widening_wins(x: Any, weight: Any, *others: Any, multiplies: int = 0) -> bool:
    """Whether a layer that would run in a half type is faster in fp32. False for wrong types.

    Up to so many ``multiplies`` by ``weight``, the caller gains whatever the shapes.
    """
    if not (isinstance(x, Tensor) and x.is_cpu and (dtype := compute_dtype(x)) in _HALVES):
        return False
    if x.dim() != 4 or not isinstance(weight, Tensor):
        return False
    large, always = weight.numel() >= _LARGE_WEIGHT, dtype in _WITHOUT_ONEDNN
    if not (always or ((large or multiplies) and weight.dtype == torch.float32)):
        return False
    # A compiled backward pass would run under autocast again.
    if torch.compiler.is_compiling() or not dispatch.runs_native("gemm", x):
        return False
    # A 3x3 on many tiny images suits none of our kernels, and stock runs it slower in fp32.
    suits_kernels = min(x.shape[2:]) >= _WINOGRAD_TILE or weight.shape[-1] == 1
    few = _FEW_IN_TRAINING if torch.is_grad_enabled() and suits_kernels else _FEW_PIXELS
    pixels = pixel_count(x)
    if not (always or (large and pixels <= few) or pixels * weight.numel() <= multiplies):
        return False
    allowed = (torch.float32, *_HALVES) if torch.is_autocast_enabled("cpu") else (dtype,)
    given = (x, weight, *(other for other in others if other is not None))
    return all(isinstance(tensor, Tensor) and tensor.dtype in allowed for tensor in given)


def widened(layer: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """``layer(x, *arguments)``, computed in fp32."""
    wide = (given.float() if isinstance(given, Tensor) else given for given in arguments)
    with torch.autocast("cpu", enabled=False):
        out = in_layout_of(x, layer(to_channels_last(x.float()), *wide))
    return out.to(compute_dtype(x))


def in_faster_layout(x: Tensor) -> Tensor:
    """Images in the layout for a trunk's convolutions.

    That is channels-last, unless stock runs them and would lose more by moving their weights.
    """
    on_stock = x.is_cpu and compute_dtype(x) not in (torch.float32, *_WITHOUT_ONEDNN)
    side = 400 if torch.is_grad_enabled() else 200  # of the smallest image that gains
    if on_stock and x.dim() == 4 and runs_fused(x) and pixel_count(x) < side**2:
        return x
    return to_channels_last(x)
