"""CAP-weighted concatenation: softmax, scaling and concatenation in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops import reference
from mbaops.ops import dispatch
from mbaops.ops.checks import FLOATS, check_map, check_operand

_OP = "cap_concat"


def _fake_forward(branches: list[Tensor], weights: Tensor, channels_last: bool) -> Tensor:
    n, _, h, w = branches[0].shape
    channels = sum(branch.shape[1] for branch in branches)
    return dispatch.new_map(branches[0], (n, channels, h, w), channels_last)


def _fake_backward(
    grad: Tensor, branches: list[Tensor], weights: Tensor, channels_last: bool
) -> list[Tensor]:
    grads = [dispatch.new_map(branch, branch.shape, channels_last) for branch in branches]
    return [*grads, weights.new_empty(weights.shape)]


_forward = dispatch.define(
    "cap_concat_forward(Tensor[] branches, Tensor weights, bool channels_last) -> Tensor",
    _fake_forward,
)
_backward = dispatch.define(
    "cap_concat_backward(Tensor grad, Tensor[] branches, Tensor weights, bool channels_last)"
    " -> Tensor[]",
    _fake_backward,
)


class _CapConcat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *branches: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *branches)
        ctx.channels_last = dispatch.is_channels_last(branches[0])
        return _forward(list(branches), weights, ctx.channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, *branches = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return dispatch.reference_gradients(
                lambda weights, *branches: reference.cap_concat(branches, weights), saved, grad
            )
        *grad_branches, grad_weights = _backward(grad, branches, weights, ctx.channels_last)
        return grad_weights, *grad_branches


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

    if not dispatch.runs_native("cap_concat_forward", first):
        return reference.cap_concat(branches, weights)
    weights = weights.to(dispatch.accumulator(first.dtype))
    if dispatch.needs_grad(weights, *branches):
        return _CapConcat.apply(weights, *branches)
    return _forward(list(branches), weights, dispatch.is_channels_last(first))
