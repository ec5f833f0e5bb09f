"""The mask that the kernels' dropout draws from a seed (see csrc/core/dropout.h)."""

import math

import torch
from torch import Tensor


def _signed(bits: int) -> int:
    return bits - (1 << 64)


def _mixed(bits: Tensor, shift: int) -> Tensor:
    """``bits ^ bits >> shift`` for unsigned bits."""
    return bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))


def seeded_dropout(x: Tensor, probability: float, seed: Tensor) -> Tensor:
    """Dropout of a map (N, C, H, W). The mask follows from ``seed``, a tensor of one int64."""
    batch, channels, *size = x.shape
    shape = batch, *size, (channels + 3) // 4, 1
    index = torch.arange(math.prod(shape), device=x.device).view(shape)
    words = seed + index * _signed(0x9E3779B97F4A7C15)
    words = _mixed(words, 30) * _signed(0xBF58476D1CE4E5B9)
    words = _mixed(_mixed(words, 27) * _signed(0x94D049BB133111EB), 31)
    draws = (words >> torch.arange(0, 64, 16, device=x.device)) & 0xFFFF
    kept = draws.flatten(3)[..., :channels] >= int(probability * 65536 + 0.5)
    return x * kept.permute(0, 3, 1, 2) * (1 / (1 - probability) if probability < 1 else 0)
