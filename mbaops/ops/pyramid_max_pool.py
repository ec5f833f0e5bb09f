"""Adaptive max pooling to several grids in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.reference.pyramid_max_pool import pyramid_max_pool as _reference
from mbaops.selection.choice import Candidate, Choice

#: The most grids that a CUDA kernel takes.
MOST_GRIDS = 8


def _fake_forward(x: Tensor, bins: list[int]) -> list[Tensor]:
    indices = x.new_empty((*x.shape[:2], sum(b * b for b in bins)), dtype=torch.int64)
    return [indices, *(x.new_empty((*x.shape[:2], b, b)) for b in bins)]


_forward_op = dispatch.define(
    "pyramid_max_pool_forward(Tensor x, int[] bins) -> Tensor[]", _fake_forward
)
_backward_op = dispatch.define(
    "pyramid_max_pool_backward(Tensor[] grads, Tensor x, Tensor indices, int[] bins) -> Tensor",
    lambda grads, x, *_: x.new_empty(x.shape),
)


def _forward(bins: Sequence[int], x: Tensor) -> Any:
    indices, *grids = _forward_op(x, bins)
    return tuple(grids), (x, indices)


def _backward(bins: Sequence[int], _: Any, grads: Any, x: Tensor, indices: Tensor) -> list[Tensor]:
    return [_backward_op(list(grads) if len(bins) > 1 else [grads], x, indices, bins)]


_training = differentiable(
    "PyramidMaxPool", _forward, _backward, lambda bins, x: _reference(x, bins)
)
_CHOICE = Choice(
    "pyramid_max_pool",
    _reference,
    lambda p, draw: (draw.map(), p.operand),
    kernel=Candidate(
        lambda x, bins: list(_training(bins, x)),
        "pyramid_max_pool_forward",
        lambda p: p.operand and not (p.cuda and len(p.operand) > MOST_GRIDS),
    ),
)


def pyramid_max_pool(x: Tensor, bins: Sequence[int]) -> list[Tensor]:
    """``[F.adaptive_max_pool2d(x, b) for b in bins]``, for x of shape (N, C, H, W)."""
    return _CHOICE.pick(x, dispatch.needs_grad(x), operand=tuple(bins))(x, bins)
