"""CAP-weighted concatenation: softmax, scaling and concatenation in one pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mbaops import reference
from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.checks import FLOATS, check_map, check_operand
from mbaops.ops.layout import is_nhwc
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_OP = "cap_concat"


def _fake_forward(branches: list[Tensor], weights: Tensor, nhwc: bool) -> Tensor:
    n, _, h, w = branches[0].shape
    channels = sum(branch.shape[1] for branch in branches)
    return dispatch.new_map(branches[0], (n, channels, h, w), nhwc)


def _fake_backward(
    grad: Tensor, branches: list[Tensor], weights: Tensor, nhwc: bool
) -> list[Tensor]:
    grads = [dispatch.new_map(branch, branch.shape, nhwc) for branch in branches]
    return [*grads, weights.new_empty(weights.shape)]


_forward = dispatch.define(
    "cap_concat_forward(Tensor[] branches, Tensor weights, bool nhwc) -> Tensor",
    _fake_forward,
)
_backward = dispatch.define(
    "cap_concat_backward(Tensor grad, Tensor[] branches, Tensor weights, bool nhwc) -> Tensor[]",
    _fake_backward,
)


def _training_backward(
    nhwc: bool, wanted: Any, grad: Tensor, weights: Tensor, *branches: Tensor
) -> Any:
    *grad_branches, grad_weights = _backward(grad, list(branches), weights, nhwc)
    return grad_weights, *grad_branches


_training = differentiable(
    "CapConcat",
    lambda nhwc, weights, *branches: (
        _forward(list(branches), weights, nhwc),
        (weights, *branches),
    ),
    _training_backward,
    lambda _, weights, *branches: reference.cap_concat(branches, weights),
)


def _on_kernel(branches: Sequence[Tensor], weights: Tensor) -> Tensor:
    wide = weights.to(dispatch.accumulator(branches[0].dtype))
    return _training(is_nhwc(branches[0]), wide, *branches)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    (count,), others = p.operand, p.out_channels - p.channels
    # The other branches share the other channels.
    widths = [p.channels, *((others + i) // (count - 1) for i in range(count - 1))]
    return [draw.map(width) for width in widths], draw.vector(count, 1)


_CHOICE = Choice(
    _OP, reference.cap_concat, _sample, kernel=Candidate(_on_kernel, "cap_concat_forward")
)


def cap_concat(branches: Sequence[Tensor], weights: Tensor) -> Tensor:
    """``cat([n * softmax(weights)[i] * branches[i] for i in range(n)], dim=1)``.

    Args:
        branches: n maps (N, C_i, H, W). The output keeps the memory format of the first.
        weights: (n,), in any floating-point dtype.
    """
    if not isinstance(branches, (list, tuple)):
        raise TypeError(f"{_OP}: branches must be a list of tensors, got {type(branches).__name__}")
    if not branches:
        raise ValueError(f"{_OP}: branches must hold at least one tensor, got none")
    if len({getattr(branch, "dtype", None) for branch in branches}) > 1:
        branches = dispatch.autocast(*branches)
    first = branches[0]
    check_map(_OP, "branches[0]", first)
    n, _, h, w = first.shape
    for i in range(1, len(branches)):
        check_operand(_OP, f"branches[{i}]", branches[i], (n, "C", h, w), first)
    check_operand(_OP, "weights", weights, (len(branches),), first, FLOATS)
    training = dispatch.needs_grad(weights, *branches)
    channels = sum([branch.shape[1] for branch in branches])
    chosen = _CHOICE.pick(first, training, operand=weights.shape, out_channels=channels)
    return chosen(branches, weights)
