"""Bilinear resizing of several coarse grids into one map, in one launch each way on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.layout import in_layout_of
from mbaops.ops.pyramid_avg_pool import MOST_GRIDS
from mbaops.ops.resize import resize
from mbaops.reference.resize_concat import resize_concat as _reference
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw


def _fake_forward(grids: Sequence[Tensor], height: int, width: int) -> Tensor:
    n, channels = grids[0].shape[:2]
    return dispatch.new_map(grids[0], (n, channels * len(grids), height, width), True)


def _fake_backward(grad: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    start = grad.shape[0], grad.shape[1] // (len(sizes) // 2)
    pairs = zip(sizes[::2], sizes[1::2], strict=True)
    return [dispatch.new_map(grad, (*start, *size), True) for size in pairs]


_forward = dispatch.define(
    "resize_concat_forward(Tensor[] grids, SymInt height, SymInt width) -> Tensor", _fake_forward
)
_backward = dispatch.define(
    "resize_concat_backward(Tensor grad, SymInt[] sizes) -> Tensor[]", _fake_backward
)
_training = differentiable(
    "ResizeConcat",
    lambda size, *grids: (_forward(list(grids), *size), grids),
    lambda _, __, grad, *grids: _backward(grad, [n for grid in grids for n in grid.shape[2:]]),
    lambda size, *grids: _reference(grids, size),
)


def _one_by_one(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    # Autocast on a GPU resizes in float32.
    return torch.cat([resize(grid, size) for grid in grids], 1).to(grids[0].dtype)


def _on_kernel(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    return in_layout_of(grids[0], _training((size[0], size[1]), *grids))


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    """The problem's shape is that of the result, and the grids are much coarser."""
    sizes = [[n // (7 + 2 * i) + 1 for n in p.size] for i in range(p.operand[0])]
    return [draw.map(size=size) for size in sizes], p.size


_CHOICE = Choice(
    "resize_concat",
    _one_by_one,
    _sample,
    kernel=Candidate(
        _on_kernel, "resize_concat_forward", lambda p: p.operand[0] <= MOST_GRIDS and not p.traits
    ),
)


def resize_concat(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """``cat([F.interpolate(grid, size, mode="bilinear") for grid in grids], dim=1)``."""
    first = grids[0]
    alike = all([g.shape[:2] == first.shape[:2] and g.dtype == first.dtype for g in grids])
    chosen = _CHOICE.pick(
        first,
        dispatch.needs_grad(*grids),
        shape=(*first.shape[:2], *size),
        operand=(len(grids),),
        traits=() if alike else ("unlike",),
    )
    return chosen(grids, size)
