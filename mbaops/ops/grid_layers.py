"""A 1x1 convolution of its own for each of several small grids, in one launch each way."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mbaops.ops import dispatch, narrow_conv
from mbaops.ops.autograd import differentiable
from mbaops.ops.layout import in_layout_of
from mbaops.ops.pyramid_max_pool import MOST_GRIDS
from mbaops.ops.tf32 import precision_traits
from mbaops.reference import grids as reference
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw


def _fake_forward(grids: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    outs, dtype = parameters[0].shape[0], grids[0].dtype
    return [
        grid.new_empty((grid.shape[0], outs, *grid.shape[2:]), dtype=kind)
        for kind in (dtype, dispatch.accumulator(dtype))
        for grid in grids
    ]


def _fake_backward(_: Any, sums: Any, grids: list[Tensor], parameters: Any) -> list[Tensor]:
    of_parameters = [sums[0].new_empty(parameter.shape) for parameter in parameters]
    return [grid.new_empty(grid.shape) for grid in grids] + of_parameters


def _flops(grids: Sequence[Sequence[int]], parameters: Sequence[Sequence[int]]) -> int:
    return 2 * parameters[0][0] * sum(map(math.prod, grids))


# This returns the outputs, and then the values before the PReLU, which the backward pass takes.
_forward_op = dispatch.define(
    "grid_layers_forward(Tensor[] grids, Tensor[] parameters) -> Tensor[]",
    _fake_forward,
    lambda grids, parameters, out_shape: _flops(grids, parameters),
)
_backward_op = dispatch.define(
    "grid_layers_backward(Tensor[] grads, Tensor[] sums, Tensor[] grids, Tensor[] parameters)"
    " -> Tensor[]",
    _fake_backward,
    lambda _, sums, grids, parameters, out_shape: 2 * _flops(grids, parameters),
)


def _forward(count: int, *inputs: Tensor) -> Any:
    outs = _forward_op(list(inputs[:count]), list(inputs[count:]))
    return tuple(outs[:count]), (*inputs, *outs[count:])


def _backward(count: int, _: Any, grads: Any, *saved: Tensor) -> Any:
    lists = grads if count > 1 else [grads], saved[-count:], saved[:count], saved[count:-count]
    return _backward_op(*map(list, lists))


_training = differentiable(
    "GridLayers",
    _forward,
    _backward,
    lambda count, *inputs: reference.grid_layers(inputs[:count], inputs[count:]),
)


def _on_kernel(grids: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    outs = _training(len(grids), *grids, *parameters)
    return [in_layout_of(grid, out) for grid, out in zip(grids, outs, strict=True)]


def _one_by_one(grids: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    layers = zip(grids, reference.layers_of(parameters, len(grids)), strict=True)
    return [narrow_conv.run([grid], weight, epilogue=rest) for grid, (weight, rest) in layers]


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    grids, wide = [draw.map(size=(b, b)) for b in p.operand], "half_weight" not in p.traits
    parameters = [draw.weight(p.out_channels, p.channels, 1, 1, wide=wide) for _ in grids]
    if "prelu" in p.traits:
        # A grid has so few values that one of them across a sharper kink would fail the check.
        parameters += [draw.vector(p.out_channels, 0, wide) for _ in grids]
        parameters += [draw.vector(p.out_channels, 0.98, wide, 0.005) for _ in grids]
    return grids, parameters


_CHOICE = Choice(
    "grid_layers",
    _one_by_one,
    _sample,
    kernel=Candidate(_on_kernel, "grid_layers_forward", lambda p: len(p.operand) <= MOST_GRIDS),
)


def grid_layers(grids: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """``prelu(conv2d(grid, weight, bias), slope)`` for each grid, of which there is at least one.

    ``parameters`` holds a 1x1 weight for each grid, all of one shape, and then either nothing or
    the biases and the slopes.
    """
    first, *_ = grids = dispatch.autocast(*grids)
    chosen = _CHOICE.pick(
        first,
        dispatch.needs_grad(*grids, *parameters),
        operand=tuple([grid.shape[3] for grid in grids]),
        out_channels=parameters[0].shape[0],
        traits=("prelu",) * (len(parameters) > len(grids)) + precision_traits(first, parameters[0]),
    )
    return chosen(grids, parameters)
