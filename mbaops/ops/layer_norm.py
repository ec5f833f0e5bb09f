"""LayerNorm after a projection: its bias, the norm and autocast's two casts in one pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.reference.layer_norm import layer_norm as reference_layer_norm
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_forward = dispatch.define(
    "layer_norm_forward(Tensor x, Tensor weight, Tensor bias, Tensor? shift, float eps, int groups)"
    " -> Tensor[]",
    lambda x, weight, bias, shift, eps, groups: [
        x.new_empty(*x.shape[:-1], x.shape[-1] // groups) for _ in range(groups)
    ],
)
_backward = dispatch.define(
    "layer_norm_backward(Tensor[] grads, Tensor x, Tensor weight, Tensor bias, Tensor? shift,"
    " float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda grads, x, weight, bias, shift, eps: (
        *(t.new_empty(t.shape) for t in (x, weight, bias)),
        weight.new_empty(0 if shift is None else shift.shape),
    ),
)


def _training_backward(options: Any, wanted: Any, grad: Any, *saved: Any) -> Any:
    return _backward(list(grad) if isinstance(grad, tuple) else [grad], *saved, options[0])


_training = differentiable(
    "LayerNorm",
    lambda options, *inputs: (tuple(_forward(*inputs, *options)), inputs),
    _training_backward,
    lambda options, *inputs: reference_layer_norm(*inputs, *options),
)


def kernel_parameters(x: Tensor, parameters: Sequence[Any]) -> Sequence[Any]:
    """Parameters as kernels read them: all in the dtype of x, or all in that of its sums."""
    wide = dispatch.accumulator(x.dtype)
    if all([t is None or t.dtype == x.dtype for t in parameters]):
        return parameters
    return [t if t is None or t.dtype == wide else t.to(wide) for t in parameters]


def _on_kernel(x: Tensor, weight: Any, bias: Any, shift: Any, eps: float, groups: int) -> Any:
    return _training((eps, groups), x, *kernel_parameters(x, (weight, bias, shift)))


def _fits_kernel(p: Problem) -> bool:
    (groups,) = p.operand
    return groups <= 8 and p.channels // groups * p.dtype.itemsize <= 4096


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    x = draw.noise((p.batch, p.area, p.channels), p.dtype).requires_grad_(draw.gradients)
    draw.leaves += [x] * draw.gradients
    shift = draw.vector(p.channels) if "shift" in p.traits else None
    return x, draw.vector(p.channels, 1), draw.vector(p.channels), shift, 1e-6, *p.operand


_CHOICE = Choice(
    "layer_norm",
    reference_layer_norm,
    _sample,
    kernel=Candidate(_on_kernel, "layer_norm_forward", _fits_kernel),
)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, eps: float, groups: int = 1
) -> tuple[Tensor, ...]:
    """``F.layer_norm`` of each of the ``groups`` equal parts of the last axis of ``x + shift``.

    x is (N, L, groups * C), and each result is (N, L, C) in the dtype of x, even under autocast.
    The three parameters have ``groups * C`` elements.
    """
    chosen = _CHOICE.pick(
        x,
        dispatch.needs_grad(x, weight, bias, shift),
        shape=(x.shape[0], x.shape[2], x.shape[1], 1),
        operand=(groups,),
        traits=() if shift is None else ("shift",),
    )
    return chosen(x, weight, bias, shift, eps, groups)
