"""The pyramid pooling transformer (PPT) branch of MBA-ASPP."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops import fusion
from mbaops._compat import is_exporting
from mbaops.errors import InputError
from mbaops.fusion.eligibility import is_unmodified
from mbaops.nn.conv_block import init_kaiming
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.global_pooling import Pooling
from mbaops.nn.mrb import MRB
from mbaops.ops.attention import attention
from mbaops.reference.adaptive_pool import adaptive_avg_pool, adaptive_max_pool

_RATIOS = (1, 2, 4, 8)


class PoolingLevel(nn.Module):
    """Shrinks a map by `ratio` (1 or even), then adds a depthwise 3x3 convolution of the result."""

    def __init__(self, channels: int, ratio: int, pooling: Pooling) -> None:
        super().__init__()
        self.ratio = ratio
        self.pooling = pooling
        if pooling == "conv":
            self.pool = DepthwiseConv2d(channels, ratio, stride=ratio)
        self.position = DepthwiseConv2d(channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if self.ratio > 1:
            x = self._shrink(x)
        elif self.pooling == "conv":
            x = self.pool(x)
        return x + self.position(x)

    def _shrink(self, x: Tensor) -> Tensor:
        ratio = self.ratio
        # round(size / ratio), halves to even, in integers so that sizes may be symbolic
        larger = torch.sym_max if is_exporting() else max  # torch 2.11 cannot compile sym_max
        height, width = (
            cast(int, larger(1, (size + ratio // 2 - 1 + size // ratio % 2) // ratio))
            for size in x.shape[2:]
        )
        if self.pooling == "avg":
            return adaptive_avg_pool(x, height, width)
        if self.pooling == "max":
            return adaptive_max_pool(x, height, width)
        missing = (0, ratio * width - x.shape[3], 0, ratio * height - x.shape[2])
        # The stride itself drops a last partial window.
        return self.pool(F.pad(x, missing) if is_exporting() or max(missing) > 0 else x)


class PoolingTransformer(nn.Module):
    """Every pixel attends to the map pooled by 1, 2, 4 and 8; an MRB follows. No residuals."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        pooling: Pooling = "avg",
        width: int = 512,
        heads: int = 8,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"the transformer width {width} must be a multiple of {heads} heads")
        self.heads = heads
        self.embed = DenseConv2d(in_channels, width, 1)
        self.embed_norm = nn.LayerNorm(width, eps=1e-6)
        self.levels = nn.ModuleList(PoolingLevel(width, ratio, pooling) for ratio in _RATIOS)
        self.level_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.project = nn.Linear(width, width)
        self.project_norm = nn.LayerNorm(width, eps=1e-6)
        self.mrb = MRB(width, 4 * width, out_channels)
        init_kaiming(self)

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[2:]
        tokens = self.embed_norm(_as_tokens(self.embed(x)))
        embedded = _as_map(tokens, size)
        pooled = torch.cat([_as_tokens(level(embedded)) for level in self.levels], 1)
        query = _call_linear(self.query, tokens)
        key_value = _call_linear(self.key_value, self.level_norm(pooled))
        attended = _call_linear(self.project, attention(query, key_value, self.heads))
        return self.mrb(_as_map(self.project_norm(attended), size))


def _call_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return fusion.run_linear(layer, x) if is_unmodified(layer, nn.Linear) else layer(x)


def _as_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _as_map(tokens: Tensor, size: torch.Size) -> Tensor:
    return tokens.unflatten(1, size).permute(0, 3, 1, 2)
