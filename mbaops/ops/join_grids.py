"""Resizes pooled grids, and concatenates or sums them with maps, in one launch each way."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mbaops.ops import dispatch, norm_act
from mbaops.ops.autograd import differentiable
from mbaops.ops.layout import in_layout_of, is_nhwc
from mbaops.ops.resize import resize
from mbaops.ops.resize_grids import sum_of_resized
from mbaops.reference import grids as reference
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_MOST_PARTS, _WIDEST_GRID = 16, 32

_forward_op = dispatch.define(
    "join_grids_forward(Tensor[] parts, int maps, bool summed) -> Tensor",
    lambda parts, _, summed: parts[0].new_empty(norm_act.joined_shape(parts[: summed or None])),
)
_backward_op = dispatch.define(
    "join_grids_backward(Tensor grad, Tensor[] parts, int maps, bool summed) -> Tensor[]",
    lambda grad, parts, *_: [part.new_empty(part.shape) for part in parts],
)

_concatenated = differentiable(
    "JoinGrids",
    lambda maps, *parts: (_forward_op(list(parts), maps, False), parts),
    lambda maps, _, grad, *parts: _backward_op(grad, list(parts), maps, False),
    lambda maps, *parts: reference.join_grids(parts[:maps], parts[maps:], False),
)
# The map is only added to the output, so it is not saved, and the reference has only its shape.
_summed = differentiable(
    "SumGrids",
    lambda _, x, *grids: (_forward_op([x, *grids], 1, True), (None, *grids)),
    lambda _, __, grad, x, *grids: [grad, *_backward_op(grad, list(grids), 0, True)],
    lambda shape, _, *grids: reference.join_grids([grids[0].new_zeros(shape)], grids, True),
)


def _on_kernel(maps: Sequence[Tensor], grids: Sequence[Tensor], summed: bool) -> Tensor:
    x = maps[0]
    out = _summed(x.shape, x, *grids) if summed else _concatenated(len(maps), *maps, *grids)
    return in_layout_of(x, out)


def _in_steps(maps: Sequence[Tensor], grids: Sequence[Tensor], summed: bool) -> Tensor:
    x, size = maps[0], maps[0].shape[2:]
    if summed:
        return x + sum_of_resized(grids, size).to(x.dtype)
    resized = [resize(grid, size) if is_nhwc(x) else sum_of_resized([grid], size) for grid in grids]
    return norm_act.run([*maps, *(part.to(x.dtype) for part in resized)], NO_EPILOGUE)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    summed = "summed" in p.traits
    maps = [draw.map()] if summed else [draw.map(), draw.map(p.out_channels)]
    return maps, [draw.map(p.out_channels, (b, b)) for b in p.operand], summed


def _fits_kernel(p: Problem) -> bool:
    return len(p.operand) > 0 and max(p.operand) <= _WIDEST_GRID and "many" not in p.traits


_CHOICE = Choice(
    "join_grids",
    _in_steps,
    _sample,
    kernel=Candidate(_on_kernel, "join_grids_forward", _fits_kernel),
)


def join_grids(maps: Sequence[Tensor], grids: Sequence[Tensor], summed: bool = False) -> Tensor:
    """``cat([*maps, *resized], 1)`` of the grids resized bilinearly to the size of the maps.

    With ``summed`` it is the sum of a single map and at least one resized grid. The result has the
    dtype and the memory format of the first map.
    """
    x = maps[0]
    maps, grids = [part.to(x.dtype) for part in maps], [grid.to(x.dtype) for grid in grids]
    chosen = _CHOICE.pick(
        x,
        dispatch.needs_grad(*maps, *grids),
        operand=tuple([grid.shape[3] for grid in grids]),
        out_channels=grids[0].shape[1] if grids else 0,
        traits=("summed",) * summed + ("many",) * (len(maps) + len(grids) > _MOST_PARTS),
    )
    return chosen(maps, grids, summed)
