"""Multi-head attention over token sequences, in stock PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def attention(query: Tensor, key_value: Tensor, heads: int) -> Tensor:
    """(N, L, C) queries attend to (N, S, 2C) keys followed by values; gives (N, L, C)."""
    width = query.shape[2] // heads
    key, value = key_value.unflatten(2, (2, heads, width)).unbind(2)
    query = query.unflatten(2, (heads, width))
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
