"""The ESP pyramid: five dilated arms, running sums, concat, residual, norm and activation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops import native
from mbaops.ops import dispatch, norm_act
from mbaops.ops.channels_last import in_layout_of
from mbaops.ops.checks import check_map, check_operand
from mbaops.ops.narrow_conv import fuses_tail, has_raw_ops
from mbaops.ops.tensor_cores import convolutions_use_tf32
from mbaops.reference.esp_pyramid import RATES
from mbaops.reference.esp_pyramid import esp_pyramid as _reference
from mbaops.reference.norm_act import NormAct

_OP = "esp_pyramid"
_ARMS = len(RATES)
_LANES = {"avx512": 16, "avx2": 8}
_WIDEST_ON_CUDA = 64  # wider arms are plain convolutions, and go to cuDNN


def _output_shape(x: Tensor, weights: Sequence[Tensor]) -> tuple[int, int, int, int]:
    n, channels, h, w = x.shape
    return n, weights[0].shape[0] + (_ARMS - 1) * channels, h, w


def _fake_backward(grad: Tensor, x: Tensor, weights: list[Tensor], tf32: bool) -> list[Tensor]:
    dtype = dispatch.accumulator(x.dtype)
    return [x.new_empty(x.shape), *(x.new_empty(weight.shape, dtype=dtype) for weight in weights)]


def _flops(x: Sequence[int], weights: Sequence[Sequence[int]]) -> int:
    return 2 * x[0] * x[2] * x[3] * sum(math.prod(weight) for weight in weights)


# `weights` holds the five dense or pointwise weights, then the depthwise ones if there are any.
_forward_op = dispatch.define(
    f"esp_pyramid_forward(Tensor x, Tensor[] weights, Tensor? residual, {norm_act.TAIL_SCHEMA},"
    " bool tf32) -> Tensor",
    lambda x, weights, *_: x.new_empty(_output_shape(x, weights)),
    lambda x, weights, *_, out_shape: _flops(x, weights),
)
_backward_op = dispatch.define(
    "esp_pyramid_backward(Tensor grad, Tensor x, Tensor[] weights, bool tf32) -> Tensor[]",
    _fake_backward,
    lambda grad, x, weights, _, out_shape: 2 * _flops(x, weights),
)


def _uses_tf32(x: Tensor) -> bool:
    return x.is_cuda and convolutions_use_tf32()


def has_kernel(x: Tensor) -> bool:
    """Whether the pyramid on ``x`` runs as one kernel."""
    too_wide = x.is_cuda and x.shape[1] > _WIDEST_ON_CUDA
    return not too_wide and dispatch.runs_native("esp_pyramid_forward", x)


def stock_wins(x: Tensor, channels: int, stride: int) -> bool:
    """Whether stock convolutions are faster in a block on ``x``, with dense arms of ``channels``.

    Our vectors lie along rows and stock's along channels, so what counts is the share of lanes
    that each fills. Stock is at its best in channels-last inference.
    """
    if not (has_raw_ops(x) and x.dtype != torch.float16):
        return False
    n, _, height, width = x.shape
    interleaved = dispatch.is_channels_last(x)
    if n * height * width < (96 if interleaved else 32) * stride**2:
        return True  # packing the weights would outlast the arithmetic
    if x.dtype == torch.float64:
        return False
    lanes = _LANES.get(native.instruction_set, 4)
    ours, stock = (size / (size + -size % lanes) for size in (-(-width // stride), channels))
    if not interleaved or torch.is_grad_enabled():
        return ours < 0.5 * stock
    # With AVX-512 stock may multiply bfloat16 as it is.
    return ours < (1.25 if x.dtype == torch.bfloat16 and lanes == 16 else 1) * stock


def raw_forward(x: Tensor, *operands: Any) -> Tensor:
    """The kernel, without checks or autograd: the weights, the residual, then a tail's fields."""
    return _forward_op(x, *operands, _uses_tf32(x))


def raw_backward(grad: Tensor, x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """The gradient of ``x``, then those of the weights."""
    return _backward_op(grad, x, weights, _uses_tf32(x))


class _Pyramid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor | None, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        return raw_forward(x, list(weights), residual, *norm_act.NO_TAIL)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = dispatch.reference_gradients(
                lambda x, *w: _reference(x, w[:_ARMS], w[_ARMS:]), saved, grad
            )
        else:
            grads = tuple(raw_backward(grad, x, weights))
        return grad if ctx.needs_input_grad[0] else None, *grads


class _SeparableWithTail(torch.autograd.Function):
    """Separable arms are cheap, so their sum is computed again in backward instead of kept."""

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
        x: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        merged = raw_forward(x, list(weights), residual, *norm_act.NO_TAIL)
        out, batch_mean, batch_variance = norm_act.raw_forward(
            [merged], None, mean, variance, weight, bias, slope, *settings, False
        )
        if settings[2]:
            mean, variance = batch_mean, batch_variance
        ctx.save_for_backward(mean, variance, weight, bias, slope, residual, x, *weights)
        ctx.settings = settings
        ctx.mark_non_differentiable(batch_mean, batch_variance)
        return out, batch_mean, batch_variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        if torch.is_grad_enabled():

            def pyramid(*inputs: Any) -> Tensor:
                residual, x, *weights = inputs[5:]
                tail = norm_act.saved_tail(inputs, ctx.settings)
                return _reference(x, weights[:_ARMS], weights[_ARMS:], residual, tail)

            return None, *dispatch.reference_gradients(pyramid, saved, grad)
        residual, x, *weights = saved[5:]
        merged = raw_forward(x, weights, residual, *norm_act.NO_TAIL)
        *tail_grads, _, grad_merged = norm_act.raw_backward(
            grad, [merged], None, *saved[:5], *ctx.settings, False, any(wanted[:3])
        )
        del merged
        grads = [*tail_grads, grad_merged, *raw_backward(grad_merged, x, weights)]
        return None, None, None, *(g if w else None for g, w in zip(grads, wanted, strict=True))


def _check_weights(x: Tensor, weights: Sequence[Tensor], depthwise: Sequence[Tensor]) -> None:
    for name, given, counts in ("weights", weights, (_ARMS,)), ("depthwise", depthwise, (0, _ARMS)):
        if not isinstance(given, (list, tuple)):
            raise TypeError(f"{_OP}: {name} must be a list of tensors, got {type(given).__name__}")
        if len(given) not in counts:
            raise ValueError(f"{_OP}: {name} must hold {_ARMS} tensors, got {len(given)}")
    channels, side = x.shape[1], 1 if depthwise else 3
    dtypes = (x.dtype, dispatch.accumulator(x.dtype))
    for i, weight in enumerate(weights):
        shape = (channels if i else "first", channels, side, side)
        check_operand(_OP, f"weights[{i}]", weight, shape, x, dtypes)
    for i, weight in enumerate(depthwise):
        check_operand(_OP, f"depthwise[{i}]", weight, (channels, 1, 3, 3), x, dtypes)
    if weights[0].numel() == 0:
        raise ValueError(f"{_OP}: weights[0] must not be empty, got {tuple(weights[0].shape)}")


def esp_pyramid(
    x: Tensor,
    weights: Sequence[Tensor],
    depthwise: Sequence[Tensor] = (),
    residual: Tensor | None = None,
    tail: NormAct | None = None,
) -> Tensor:
    """``tail(cat([a1, a2, a2+a4, a2+a4+a8, a2+a4+a8+a16]) + residual)``.

    Arm ``ad`` is a 3x3 convolution of x with dilation d and zero padding. The kernels work in NCHW.

    Args:
        x: (N, C, H, W). The output keeps its memory format.
        weights: five of (C, C, 3, 3), or of (C, C, 1, 1) after ``depthwise``; in x's dtype or in
            float32. The first may have any number of outputs.
        depthwise: five of (C, 1, 3, 3), which make the arms separable.
        residual: shaped like the output.
        tail: a norm and an activation, as in ``norm_act``.
    """
    x, residual = dispatch.autocast(x, residual)
    check_map(_OP, "x", x)
    _check_weights(x, weights, depthwise)
    shape = _output_shape(x, weights)
    if residual is not None:
        check_operand(_OP, "residual", residual, shape, x)
    if tail is not None:
        norm_act.check_tail(_OP, tail, shape, x)

    if not has_kernel(x):
        out = _reference(x, weights, depthwise, residual)
        return out if tail is None else norm_act.norm_act(out, tail)
    weights = [*weights, *depthwise]
    records = dispatch.needs_grad(x, residual, *weights, *norm_act.parameters_of(tail or NormAct()))
    if tail is not None and records and depthwise:
        arguments = norm_act.function_arguments(tail)
        out, mean, variance = _SeparableWithTail.apply(*arguments, residual, x, *weights)
        norm_act.update_running(tail, out, mean, variance)
    elif tail is not None and not records and fuses_tail(tail):
        out = raw_forward(x, weights, residual, *norm_act.kernel_arguments(tail))
    else:
        out = _Pyramid.apply(residual, x, *weights)
        out = out if tail is None else norm_act.norm_act(out, tail)
    return in_layout_of(x, out)
