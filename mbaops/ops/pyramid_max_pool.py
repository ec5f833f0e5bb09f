"""Adaptive max pooling to several grids in one pass over memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.reference.pyramid_max_pool import pyramid_max_pool as _reference
from mbaops.selection.choice import Candidate, Choice

_OP = "pyramid_max_pool"

_argmax = dispatch.define(
    "pyramid_argmax(Tensor x, int[] bins) -> Tensor",
    lambda x, bins: x.new_empty((*x.shape[:2], sum(b * b for b in bins)), dtype=torch.int64),
)


def _on_kernel(x: Tensor, bins: Sequence[int]) -> list[Tensor]:
    values = x.flatten(2).gather(2, _argmax(x.detach(), bins))
    grids = values.split([count * count for count in bins], 2)
    return [grid.unflatten(2, (b, b)).contiguous() for grid, b in zip(grids, bins, strict=True)]


_CHOICE = Choice(
    _OP, _reference, kernel=Candidate(_on_kernel, "pyramid_argmax", lambda p: p.operand)
)


def pyramid_max_pool(x: Tensor, bins: Sequence[int]) -> list[Tensor]:
    """``[F.adaptive_max_pool2d(x, b) for b in bins]``, for x of shape (N, C, H, W)."""
    return _CHOICE.pick(x, dispatch.needs_grad(x), operand=tuple(bins))(x, bins)
