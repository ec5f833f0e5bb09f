"""Concat, BatchNorm, residual and activation in one op that keeps only its inputs for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.checks import check_int, check_map, check_operand
from mbaops.reference.activation import NONE, PRELU, SILU
from mbaops.reference.norm_act import NormAct
from mbaops.reference.norm_act import norm_act as _reference

_OP = "norm_act"

#: The first seven fields of `NormAct`, as every raw op with a fused tail takes them.
TAIL_SCHEMA = (
    "Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, Tensor? slope, float eps,"
    " int activation"
)
#: Those arguments for a raw op that is to apply nothing.
NO_TAIL = (None, None, None, None, None, 0.0, NONE)


def kernel_arguments(tail: NormAct) -> tuple[Any, ...]:
    """The arguments for ``TAIL_SCHEMA``."""
    return tail[:7]


def parameters_of(tail: NormAct) -> tuple[Tensor | None, ...]:
    """The fields that get gradients."""
    return tail.weight, tail.bias, tail.slope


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
    batch_statistics, channels_last = rest[-2:]
    out = dispatch.new_map(parts[0], joined_shape(parts), channels_last)
    return out, *_fake_vectors(parts, 2, batch_statistics)


def _fake_backward(grad: Tensor, parts: list[Tensor], residual: Any, *rest: Any) -> list[Tensor]:
    channels_last, want_parameters = rest[-2:]
    return [
        *_fake_vectors(parts, 3, want_parameters),
        dispatch.new_map(grad, grad.shape, channels_last, residual is not None),
        *(dispatch.new_map(part, part.shape, channels_last) for part in parts),
    ]


raw_forward = dispatch.define(
    f"norm_act_forward(Tensor[] parts, Tensor? residual, {TAIL_SCHEMA}, bool batch_statistics,"
    " bool channels_last) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
)
raw_backward = dispatch.define(
    f"norm_act_backward(Tensor grad, Tensor[] parts, Tensor? residual, {TAIL_SCHEMA},"
    " bool batch_statistics, bool channels_last, bool want_parameters) -> Tensor[]",
    _fake_backward,
)
# On the CPU, in NCHW: turns `grad` into that of `x`, and returns the parameters'.
raw_backward_in_place = dispatch.define(
    f"norm_act_backward_in_place(Tensor(a!) grad, Tensor x, {TAIL_SCHEMA}, bool batch_statistics)"
    " -> Tensor[]",
    lambda grad, x, *_: _fake_vectors([x], 3, True),
)


def saved_tail(saved: Sequence[Tensor | None], settings: tuple[float, int, bool]) -> NormAct:
    """The tail that repeats a forward pass, from its five tensors, and moves no running average."""
    mean, variance = (None, None) if settings[2] else saved[:2]
    return NormAct(mean, variance, saved[2], saved[3], saved[4], *settings)


class _NormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[float, int, bool],
        mean: Tensor | None,
        variance: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Tensor | None,
        residual: Tensor | None,
        *parts: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.settings, ctx.channels_last = settings, dispatch.is_channels_last(parts[0])
        out, batch_mean, batch_variance = raw_forward(
            list(parts), residual, mean, variance, weight, bias, slope, *settings, ctx.channels_last
        )
        if settings[2]:
            mean, variance = batch_mean, batch_variance
        # Without an activation, backward does not need the residual's value.
        kept = None if settings[1] == NONE else residual
        ctx.save_for_backward(mean, variance, weight, bias, slope, kept, *parts)
        ctx.mark_non_differentiable(batch_mean, batch_variance)
        return out, batch_mean, batch_variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grads: Sequence[Tensor | None]
        if saved[5] is None and not any(wanted[:3]) and not any(wanted[4:]):
            grads = [None] * len(wanted)
        elif torch.is_grad_enabled():
            grads = dispatch.reference_gradients(
                lambda *t: _reference(t[6:], saved_tail(t, ctx.settings), t[5]), saved, grad
            )[2:]
        else:
            options = (*ctx.settings, ctx.channels_last, any(wanted[:3]))
            grads = raw_backward(grad, list(saved[6:]), saved[5], *saved[:5], *options)
        grads = [*grads[:3], grad if saved[5] is None else grads[3], *grads[4:]]
        return None, None, None, *(g if w else None for g, w in zip(grads, wanted, strict=True))


def check_parts(op: str, x: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Requires a map, or several that differ in their channels alone, and returns them.

    Autocast settles their dtype where they differ in that too.
    """
    parts: list[Any] = list(x) if isinstance(x, (list, tuple)) else [x]
    if not parts:
        raise ValueError(f"{op}: x must hold at least one map, got none")
    if len(parts) > 1 and len({getattr(part, "dtype", None) for part in parts}) > 1:
        parts = list(dispatch.autocast(*parts))
    first = parts[0]
    check_map(op, "x", first)
    for i in range(1, len(parts)):
        n, _, h, w = first.shape
        check_operand(op, f"x[{i}]", parts[i], (n, "C", h, w), first)
    return parts


def check_tail(op: str, tail: NormAct, shape: Sequence[int], like: Tensor) -> None:
    """Requires a tail that fits a map of ``shape``, with the dtype and device of ``like``."""
    dtypes, channels = (like.dtype, dispatch.accumulator(like.dtype)), (shape[1],)
    device = like.device
    for i, tensor in enumerate(tail[:5]):
        if tensor is not None and not (
            isinstance(tensor, Tensor)
            and tensor.shape == channels
            and tensor.dtype in dtypes
            and tensor.device == device
        ):
            check_operand(op, NormAct._fields[i], tensor, channels, like, dtypes)
    if (tail.running_mean is None) != (tail.running_var is None):
        raise ValueError(f"{op}: running_mean and running_var must be given together, got one")
    check_int(op, "activation", tail.activation, NONE, SILU)
    if tail.activation == PRELU if tail.slope is None else tail.activation != PRELU:
        raise ValueError(f"{op}: slope must be given for PReLU, and for no other activation")
    if tail.batch_statistics and shape[0] * shape[2] * shape[3] == 1:
        raise ValueError(
            f"{op}: batch statistics need more than one value per channel, got shape {tuple(shape)}"
        )


def function_arguments(tail: NormAct) -> tuple[Any, ...]:
    """A tail as an ``autograd.Function`` takes it: its settings, then its five tensors."""
    statistics = (None, None) if tail.batch_statistics else tail[:2]
    return (tail.eps, tail.activation, tail.batch_statistics), *statistics, *parameters_of(tail)


def update_running(tail: NormAct, out: Tensor, mean: Tensor, variance: Tensor) -> None:
    """Moves the running statistics toward the mean and biased variance of a map like ``out``."""
    if not tail.batch_statistics or tail.running_mean is None or tail.running_var is None:
        return
    count = out.numel() // out.shape[1]
    running = [tail.running_mean, tail.running_var]
    if not torch.compiler.is_compiling():
        # As in F.batch_norm, the update leaves valid a graph that holds the old statistics.
        running = [tensor.data for tensor in running]
    batch = [mean.to(running[0].dtype), (variance * (count / (count - 1))).to(running[1].dtype)]
    torch._foreach_lerp_(running, batch, tail.momentum)


def norm_act(x: Tensor | Sequence[Tensor], tail: NormAct, residual: Tensor | None = None) -> Tensor:
    """``act(batch_norm(cat(x, dim=1)) + residual)``.

    Args:
        x: (N, C, H, W), or several such maps. The output keeps the memory format of the first.
        tail: the norm and the activation. Its tensors are (C,), in x's dtype or in float32.
        residual: shaped like the output.
    """
    return norm_act_of_parts(check_parts(_OP, x), tail, residual)


def norm_act_of_parts(parts: list[Tensor], tail: NormAct, residual: Tensor | None) -> Tensor:
    """``norm_act`` of what ``check_parts`` has returned."""
    first, shape = parts[0], joined_shape(parts)
    check_tail(_OP, tail, shape, first)
    if residual is not None:
        if getattr(residual, "dtype", None) != first.dtype:
            residual, *parts = dispatch.autocast(residual, *parts)
            first = parts[0]
        check_operand(_OP, "residual", residual, shape, first)

    if not dispatch.runs_native("norm_act_forward", first) or (
        len(parts) > 1 and not all(part.shape[1] for part in parts)
    ):
        return _reference(parts, tail, residual)
    if residual is not None and len(parts) > 1:
        parts = [torch.cat(parts, 1)]
    if dispatch.needs_grad(*parts, residual, *parameters_of(tail)):
        out, mean, variance = _NormAct.apply(*function_arguments(tail), residual, *parts)
    else:
        out, mean, variance = raw_forward(
            parts,
            residual,
            *kernel_arguments(tail),
            tail.batch_statistics,
            dispatch.is_channels_last(first),
        )
    update_running(tail, out, mean, variance)
    return out
