"""A map's mean, maximum and weighted sum in one read, and all of its gradients in one write."""

from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.layout import to_nhwc
from mbaops.reference.global_pools import global_pools as reference_global_pools
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_MOST_READERS = 8

# The raw ops take the weight as an NHWC map of one image.
_forward = dispatch.define(
    "global_pools_forward(Tensor x, Tensor? weight, bool mean, bool max) -> (Tensor, Tensor)",
    lambda x, weight, mean, maximum: (
        x.new_empty(mean + maximum + (weight is not None), *x.shape[:2]),
        x.new_empty(x.shape[:2], dtype=dispatch.accumulator(x.dtype)),
    ),
)


def _fake_backward(grad: Tensor, others: Any, x: Tensor, weight: Any, *rest: Any) -> Any:
    *_, want_x, want_weight = rest
    shape = weight.shape if want_weight else ()
    return dispatch.new_map(x, x.shape, True, want_x), dispatch.new_map(x, shape, True, want_weight)


_backward = dispatch.define(
    "global_pools_backward(Tensor grad, Tensor[] others, Tensor x, Tensor? weight, Tensor pooled,"
    " Tensor ties, bool mean, bool max, bool want_x, bool want_weight) -> (Tensor, Tensor)",
    _fake_backward,
)


def _training_forward(options: Any, x: Tensor, weight: Any) -> Any:
    mean, maximum, views = options
    pooled, ties = _forward(x, weight, mean, maximum)
    return (pooled, *[x.view_as(x) for _ in range(views)]), (x, weight, pooled, ties)


def _training_backward(options: Any, wanted: Any, grad: Any, *saved: Any) -> Any:
    first, *others = grad if isinstance(grad, tuple) else (grad,)
    return _backward(first, others, *saved, *options[:2], *wanted)


def _training_reference(options: Any, x: Tensor, weight: Any) -> Any:
    return reference_global_pools(x, weight if weight is None else weight.transpose(0, 1), *options)


_training = differentiable(
    "GlobalPools", _training_forward, _training_backward, _training_reference
)


def _on_kernel(x: Tensor, weight: Any, mean: bool, maximum: bool, readers: int) -> Any:
    x = to_nhwc(x)
    if weight is not None:
        weight = weight.transpose(0, 1).to(x.dtype, memory_format=torch.channels_last)
    # A compiled graph adds up gradients in one pass by itself.
    sums = dispatch.needs_grad(x) and not torch.compiler.is_compiling()
    count = min(readers, _MOST_READERS) if sums else 0
    pooled, *views = _training((mean, maximum, count), x, weight)
    return pooled, *views, *[x] * (readers - count)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    readers, *size = p.operand
    weight = draw.weight(p.channels, 1, *size) if size else None
    return draw.map(), weight, "mean" in p.traits, "max" in p.traits, readers


_CHOICE = Choice(
    "global_pools",
    reference_global_pools,
    _sample,
    kernel=Candidate(_on_kernel, "global_pools_forward"),
)


def global_pools(
    x: Tensor, weight: Tensor | None, mean: bool, maximum: bool, readers: int = 0
) -> tuple[Tensor, ...]:
    """Poolings of the whole map x, stacked as (count, N, C), and then x for each other reader.

    The stack holds the mean and the maximum if they are asked for. With a ``weight`` of
    (C, 1, kH, kW), it ends with the weighted sum of x averaged to that size.

    Autograd adds the gradients of a tensor's readers two at a time. If each takes one of the maps
    that this returns, and does not write to it, one pass adds them all.
    """
    chosen = _CHOICE.pick(
        x,
        dispatch.needs_grad(x, weight),
        operand=(readers,) if weight is None else (readers, *weight.shape[2:]),
        traits=("mean",) * mean + ("max",) * maximum,
    )
    return chosen(x, weight, mean, maximum, readers)
