"""An epilogue as an op of its own: concatenation, BatchNorm, a residual and an activation.

It keeps only its inputs for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops import _compat
from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import is_nhwc
from mbaops.reference.activation import NONE, PRELU, SILU, activate
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.norm_act import norm_act as reference_norm_act
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw


def joined_shape(parts: Sequence[Tensor]) -> tuple[int, int, int, int]:
    """The shape of the maps' concatenation."""
    n, channels, h, w = parts[0].shape
    for part in parts[1:]:
        channels += part.shape[1]
    return n, channels, h, w


def _fake_vectors(parts: Sequence[Tensor], count: int, wanted: bool) -> list[Tensor]:
    size, dtype = joined_shape(parts)[1] if wanted else 0, dispatch.accumulator(parts[0].dtype)
    return [parts[0].new_empty(size, dtype=dtype) for _ in range(count)]


def _fake_forward(parts: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, batch_statistics, nhwc = rest
    out = dispatch.new_map(parts[0], joined_shape(parts), nhwc)
    return out, *_fake_vectors(parts, 2, batch_statistics)


def _fake_backward(grad: Tensor, parts: list[Tensor], residual: Any, *rest: Any) -> list[Tensor]:
    *_, nhwc, want_parameters = rest
    return [
        *_fake_vectors(parts, 3, want_parameters),
        dispatch.new_map(grad, grad.shape, nhwc, residual is not None),
        *(dispatch.new_map(part, part.shape, nhwc) for part in parts),
    ]


_forward = dispatch.define(
    f"norm_act_forward(Tensor[] parts, Tensor? residual, {EPILOGUE}, bool batch_statistics,"
    " bool nhwc) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
)
#: The part of a schema that takes `tracking_arguments`, for a raw op that updates the statistics.
TRACKING_EPILOGUE = (
    EPILOGUE.replace("? mean", "(m!)? mean").replace("? variance", "(v!)? variance")
    + ", Tensor(b!)? batches, float momentum"
)
_tracking = dispatch.define(
    f"norm_act_tracking(Tensor[] parts, Tensor? residual, {TRACKING_EPILOGUE}, bool nhwc)"
    " -> (Tensor, Tensor, Tensor)",
    lambda parts, *rest: _fake_forward(parts, True, rest[-1]),
)
_statistics = dispatch.define(
    f"norm_act_statistics(Tensor x, {TRACKING_EPILOGUE}, bool nhwc) -> (Tensor, Tensor)",
    lambda x, *_: tuple(_fake_vectors([x], 2, True)),
)
_backward = dispatch.define(
    f"norm_act_backward(Tensor grad, Tensor[] parts, Tensor? residual, {EPILOGUE},"
    " bool batch_statistics, bool nhwc, bool want_parameters) -> Tensor[]",
    _fake_backward,
)
#: On the CPU, in NCHW: turns `grad` into the gradient of `x`, and returns those of the parameters.
backward_in_place = dispatch.define(
    f"norm_act_backward_in_place(Tensor(a!) grad, Tensor x, {EPILOGUE}, bool batch_statistics)"
    " -> (Tensor, Tensor, Tensor)",
    lambda grad, x, *_: tuple(_fake_vectors([x], 3, True)),
)


def tracks_in_kernel(epilogue: Epilogue) -> bool:
    """Whether the epilogue has running statistics to update, and a kernel may write them.

    A compiled graph gets only ops without side effects, which it is free to run again.
    """
    mean, variance = epilogue.running_mean, epilogue.running_var
    if mean is None or variance is None or not epilogue.batch_statistics:
        return False
    return not torch.compiler.is_compiling() and mean.is_contiguous() and variance.is_contiguous()


def tracking_arguments(epilogue: Epilogue) -> tuple[Any, ...]:
    """The arguments of a raw op that updates the statistics.

    As in stock, only the count gets a new version, so a graph with the old statistics stays valid.
    """
    if epilogue.batches is not None:
        torch.autograd.graph.increment_version(epilogue.batches)
    return *epilogue.kernel_arguments(), epilogue.batches, epilogue.momentum


def forward(
    parts: Sequence[Tensor], epilogue: Epilogue, residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel without autograd. It gives the output, and the batch's mean and variance.

    With batch statistics it updates any running ones, which `tracks_in_kernel` must allow.
    """
    batch_statistics, nhwc = epilogue.batch_statistics, is_nhwc(parts[0])
    if batch_statistics and epilogue.running_mean is not None:
        return _tracking(list(parts), residual, *tracking_arguments(epilogue), nhwc)
    return _forward(list(parts), residual, *epilogue.kernel_arguments(), batch_statistics, nhwc)


def backward(
    grad: Tensor,
    parts: Sequence[Tensor],
    epilogue: Epilogue,
    residual: Tensor | None = None,
    want_parameters: bool = True,
) -> list[Any]:
    """The gradients of the epilogue's five tensors, of the residual, and of each part."""
    options = epilogue.batch_statistics, is_nhwc(parts[0]), want_parameters
    grads = _backward(grad, list(parts), residual, *epilogue.kernel_arguments(), *options)
    return [None, None, *grads]


def with_statistics(epilogue: Epilogue, mean: Any, variance: Any) -> Epilogue:
    """With batch statistics, a copy that holds these in place of the running ones, and no count.

    The backward kernel needs the batch's own. The reference needs None, so that it updates nothing.
    """
    if not epilogue.batch_statistics:
        return epilogue
    _, _, weight, bias, slope, eps, activation, _, momentum, _ = epilogue
    return Epilogue(mean, variance, weight, bias, slope, eps, activation, True, momentum)


def update_running(epilogue: Epilogue, out: Tensor, mean: Tensor, variance: Tensor) -> None:
    """The kernel's update in stock ops, from the mean and biased variance of a map like ``out``."""
    running_mean, running_var = epilogue.running_mean, epilogue.running_var
    if epilogue.batch_statistics and epilogue.batches is not None:
        epilogue.batches.add_(1)
    if not epilogue.batch_statistics or running_mean is None or running_var is None:
        return
    count = out.numel() // out.shape[1]
    running = [running_mean, running_var]
    if not torch.compiler.is_compiling():
        # As in F.batch_norm, the update leaves valid a graph that holds the old statistics.
        running = [tensor.data for tensor in running]
    batch = [mean.to(running_mean.dtype), (variance * (count / (count - 1))).to(running_var.dtype)]
    _compat.for_each("lerp_", running, batch, epilogue.momentum)


def statistics(x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
    """The batch's mean and biased variance, without autograd. The running ones move toward them."""
    if tracks_in_kernel(epilogue):
        return _statistics(x, *tracking_arguments(epilogue), is_nhwc(x))
    if torch.compiler.is_compiling():
        wide = x.to(dispatch.accumulator(x.dtype))
        variance, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
    else:
        mean, variance = _statistics(x, *tracking_arguments(NO_EPILOGUE), is_nhwc(x))
    update_running(epilogue, x, mean, variance)
    return mean, variance


def unflatten(settings: Epilogue, tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The epilogue whose ``tensors()`` begin an autograd function's inputs, and the others."""
    mean, variance, weight, bias, slope, *others = tensors
    return settings.with_tensors(mean, variance, weight, bias, slope), *others


def apply(function: Any, epilogue: Epilogue, *others: Tensor | None) -> Tensor:
    """Calls an autograd function whose inputs `unflatten` reads, and updates the statistics."""
    if tracks_in_kernel(epilogue):
        return function(epilogue.with_tensors(), *epilogue.tensors(), *others)[0]
    bare = with_statistics(epilogue, None, None)
    out, mean, variance = function(bare.with_tensors(), *bare.tensors(), *others)
    update_running(epilogue, out, mean, variance)
    return out


def _training_forward(settings: Epilogue, *inputs: Any) -> tuple[Any, Sequence[Any]]:
    epilogue, residual, *parts = unflatten(settings, inputs)
    out, mean, variance = forward(parts, epilogue, residual)
    # Without an activation, the residual is only added to the output.
    kept = None if epilogue.activation == NONE else residual
    used = with_statistics(epilogue, mean, variance)
    return (out, mean, variance), (*used.tensors(), kept, *parts)


def _training_backward(settings: Epilogue, wanted: Any, grad: Tensor, *saved: Any) -> Any:
    epilogue, residual, *parts = unflatten(settings, saved)
    return backward(grad, parts, epilogue, residual, any(wanted[: len(epilogue.tensors())]))


def _training_reference(settings: Epilogue, *inputs: Any) -> Tensor:
    epilogue, residual, *parts = unflatten(settings, inputs)
    return reference_norm_act(parts, with_statistics(epilogue, None, None), residual)


_training = differentiable(
    "NormAct", _training_forward, _training_backward, _training_reference, statistics=True
)


def _tracking_forward(settings: Epilogue, *inputs: Any) -> tuple[Tensor, Sequence[Any]]:
    (out, _, _), saved = _training_forward(settings, *inputs)
    return out, saved


# The usual training step, which costs Python less without the statistics among its outputs.
_tracking_step = differentiable(
    "NormAct", _tracking_forward, _training_backward, _training_reference
)


def _on_kernel(parts: list[Tensor], epilogue: Epilogue, residual: Tensor | None) -> Tensor:
    if len(parts) > 1 and (residual is not None or not all([part.shape[1] for part in parts])):
        parts = [torch.cat(parts, 1)]
    if tracks_in_kernel(epilogue):
        return _tracking_step(epilogue.with_tensors(), *epilogue.tensors(), residual, *parts)
    if epilogue.batch_statistics or dispatch.needs_grad(*parts, residual, *epilogue.tensors()):
        return apply(_training, epilogue, residual, *parts)
    return forward(parts, epilogue, residual)[0]


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    channels, traits = p.out_channels, p.traits
    activation = (PRELU if "slopes" in traits else SILU) if "activation" in traits else NONE
    if "norm" in traits:
        epilogue = draw.epilogue(channels, activation, "batch" in traits)
    else:
        bias = draw.vector(channels) if "bias" in traits else None
        slope = draw.vector(channels, 0.9, scale=0.02) if activation == PRELU else None
        epilogue = Epilogue(bias=bias, slope=slope, activation=activation)
    parts = [draw.map(count) for count in (p.channels, channels - p.channels) if count]
    return parts, epilogue, draw.map(channels) if "residual" in traits else None


_CHOICE = Choice(
    "norm_act", reference_norm_act, _sample, kernel=Candidate(_on_kernel, "norm_act_forward")
)


def run(parts: list[Tensor], epilogue: Epilogue, residual: Tensor | None = None) -> Tensor:
    """``act(batch_norm(cat(parts, dim=1)) + residual)``, in the layout of the first part."""
    mean, _, weight, bias, slope, _, activation, batch_statistics, _, _ = epilogue
    first = parts[0]
    training = dispatch.needs_grad(*parts, residual, weight, bias, slope)
    traits: tuple[str, ...] = ("activation",) if activation else ()
    if slope is not None:
        traits += ("slopes",) if slope.stride(0) else ("one_slope",)
    if batch_statistics:
        traits += ("norm", "batch")
    elif mean is not None or weight is not None:
        traits += ("norm",)
    elif bias is not None:
        traits += ("bias",)
    if residual is not None:
        traits += ("residual",)
    if len(parts) > 1:
        traits += ("joined",)
    channels = first.shape[1] if len(parts) == 1 else joined_shape(parts)[1]
    chosen = _CHOICE.pick(first, training, out_channels=channels, traits=traits)
    return chosen(parts, epilogue, residual)


def finish(out: Tensor, epilogue: Epilogue, residual: Tensor | None = None) -> Tensor:
    """Applies an epilogue to the fresh result of a convolution, which it may overwrite."""
    only_activates = epilogue.bias is None and residual is None and not epilogue.has_norm()
    if only_activates and epilogue.activation != PRELU:
        return activate(out, epilogue.activation, inplace=True)
    return run([out], epilogue, residual)
