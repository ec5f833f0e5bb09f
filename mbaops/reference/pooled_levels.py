"""The levels from which a pooling transformer takes its keys, in stock PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops._compat import is_exporting
from mbaops.reference.adaptive_pool import adaptive_avg_pool, adaptive_max_pool

#: csrc/core/pooled_levels.h has the same order.
Pooling = Literal["avg", "max", "conv"]


def as_tokens(x: Tensor) -> Tensor:
    """A map (N, C, H, W) as a sequence (N, H * W, C)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def from_tokens(tokens: Tensor, size: Sequence[int]) -> Tensor:
    """The inverse of `as_tokens`, which gives an NHWC map."""
    return tokens.unflatten(1, size).permute(0, 3, 1, 2)


def shrunk(size: int, ratio: int) -> int:
    """``max(1, round(size / ratio))`` for a ratio that is 1 or even. The size may be symbolic."""
    if ratio == 1:
        return size
    larger = torch.sym_max if is_exporting() else max  # torch 2.11 cannot compile sym_max
    return cast(int, larger(1, (size + ratio // 2 - 1 + size // ratio % 2) // ratio))


def shrink(
    x: Tensor, ratio: int, pooling: Pooling, convolve: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """Pools adaptively, or else with a convolution whose size and stride are ``ratio``."""
    if ratio == 1:
        return x if convolve is None else convolve(x)
    height, width = shrunk(x.shape[2], ratio), shrunk(x.shape[3], ratio)
    if convolve is None:
        return (adaptive_avg_pool if pooling == "avg" else adaptive_max_pool)(x, height, width)
    missing = (0, ratio * width - x.shape[3], 0, ratio * height - x.shape[2])
    # The stride itself drops a last partial window.
    return convolve(F.pad(x, missing) if is_exporting() or max(missing) > 0 else x)


def _next_filter(parameters: Iterator[Tensor], stride: int, padding: int, x: Tensor) -> Tensor:
    weight, bias = next(parameters).to(x.dtype), next(parameters).to(x.dtype)
    return F.conv2d(x, weight, bias, stride, padding, groups=x.shape[1])


def pooled_levels(
    x: Tensor, parameters: Sequence[Tensor], pooling: Pooling, ratios: Sequence[int]
) -> Tensor:
    """The tokens of ``p + depthwise3x3(p)`` for ``p = shrink(x, ratio)``, ratio after ratio."""
    remaining, levels = iter(parameters), []
    for ratio in ratios:
        convolve = partial(_next_filter, remaining, ratio, 0) if pooling == "conv" else None
        pooled = shrink(x, ratio, pooling, convolve)
        levels.append(as_tokens(pooled + _next_filter(remaining, 1, 1, pooled)))
    return torch.cat(levels, 1)
