"""The pyramid pooling transformer (PPT) branch of MBA-ASPP."""

import torch
from torch import Tensor, nn

from mbaops import fusion
from mbaops.errors import InputError
from mbaops.fusion.eligibility import is_unmodified
from mbaops.nn._fused import pooling_transformer as fused
from mbaops.nn.conv_block import init_kaiming
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.mrb import MRB
from mbaops.nn.pooling_level import PoolingLevel
from mbaops.ops.attention import attention
from mbaops.reference.pooled_levels import Pooling, as_tokens, from_tokens

_RATIOS = (1, 2, 4, 8)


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
        if (out := fused.transformer(self, x)) is not None:
            return out
        size = x.shape[2:]
        tokens = self.embed_norm(as_tokens(self.embed(x)))
        embedded = from_tokens(tokens, size)
        pooled = torch.cat([as_tokens(level(embedded)) for level in self.levels], 1)
        query = _call_linear(self.query, tokens)
        key_value = _call_linear(self.key_value, self.level_norm(pooled))
        attended = _call_linear(self.project, attention(query, key_value, self.heads))
        return self.mrb(from_tokens(self.project_norm(attended), size))


def _call_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return fusion.run_linear(layer, x) if is_unmodified(layer, nn.Linear) else layer(x)
