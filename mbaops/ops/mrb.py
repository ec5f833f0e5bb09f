"""The MobileNetV2 residual block of MBA-ASPP: 1x1, Hardswish, depthwise 3x3, Hardswish, 1x1."""

import math
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.channels_last import as_map, in_layout_of, pixel_rows, to_channels_last
from mbaops.ops.checks import check_map, check_operand
from mbaops.ops.linear import matmul
from mbaops.ops.tensor_cores import has_half_products
from mbaops.ops.widening import widened, widening_wins
from mbaops.reference.mrb import mrb as reference_mrb
from mbaops.reference.mrb import mrb_hidden as reference_hidden

_OP = "mrb"

# An expansion this small takes less time in the fp32 kernel than oneDNN takes to set it up.
_SET_UP_MULTIPLIES = 12_000_000


def _fake_block(x: Tensor, w_expand: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    w_project, want_hidden = rest[3], rest[-1]
    batch, _, *size = x.shape
    return (
        dispatch.new_map(x, (batch, w_project.shape[0], *size), True),
        dispatch.new_map(x, (batch, w_expand.shape[0], *size), True, want_hidden),
    )


def _fake_hidden_backward(
    grad: Tensor, hidden: Tensor, weight: Tensor, bias: Any, want_out: bool
) -> tuple[Tensor, ...]:
    return (
        dispatch.new_map(hidden, hidden.shape, True, want_out),
        dispatch.new_map(hidden, hidden.shape, True),
        hidden.new_empty(hidden.shape[1]),
        hidden.new_empty(weight.shape),
        hidden.new_empty(hidden.shape[1]),
    )


_block = dispatch.define(
    "mrb_forward(Tensor x, Tensor w_expand, Tensor? b_expand, Tensor w_depthwise,"
    " Tensor? b_depthwise, Tensor w_project, Tensor? b_project, Tensor? residual,"
    " bool want_hidden) -> (Tensor, Tensor)",
    _fake_block,
    lambda x, w, *rest, out_shape: 2 * x[0] * x[2] * x[3] * w[0] * (x[1] + 9 + rest[3][0]),
)
_hidden_forward = dispatch.define(
    "mrb_hidden_forward(Tensor hidden, Tensor weight, Tensor? bias) -> Tensor",
    lambda hidden, *_: dispatch.new_map(hidden, hidden.shape, True),
    lambda hidden, *_, out_shape: 18 * math.prod(hidden),
)
_hidden_backward = dispatch.define(
    "mrb_hidden_backward(Tensor grad, Tensor hidden, Tensor weight, Tensor? bias, bool want_out)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_hidden_backward,
    lambda grad, *_, out_shape: 36 * math.prod(grad),
)


def _fuses(x: Tensor, hidden_channels: int, out_channels: int, training: bool) -> bool:
    """Whether one kernel runs the whole block; if not, torch's BLAS runs the two products."""
    if not dispatch.runs_native("mrb_forward", x):
        return False
    if x.is_cpu and dispatch.runs_native("gemm", x):
        return x.dtype == torch.float32
    # The kernel's registers hold 128 channels. One block walks the whole hidden width, so a wide
    # one needs enough pixels to occupy the GPU; cuBLAS splits it among blocks.
    pixels = x.shape[0] * x.shape[2] * x.shape[3]
    return (
        not training
        and x.dtype in (torch.float16, torch.bfloat16)
        and max(x.shape[1], out_channels) <= 128
        and (hidden_channels <= 256 or pixels >= 16 * hidden_channels)
        and (not x.is_cuda or has_half_products(x.device.index))
    )


def _convolves(x: Tensor) -> bool:
    """Whether to take a 1x1 layer as a convolution: in half types oneDNN's beats its product."""
    return x.is_cpu and x.dtype.itemsize == 2


def _pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _convolves(x):
        return torch.conv2d(x, weight, bias)
    return as_map(matmul(pixel_rows(x), weight.flatten(1).T, bias), x)


def _pointwise_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias. The first needs only the shape of x."""
    if _convolves(x):
        geometry = (1, 1), (0, 0), (1, 1), False, (0, 0), 1
        convolution_backward = torch.ops.aten.convolution_backward.default
        grads = convolution_backward(grad, x, weight, weight.shape[:1], *geometry, wanted)
        return tuple(found if want else None for found, want in zip(grads, wanted, strict=True))
    rows = pixel_rows(grad)
    return (
        as_map(matmul(rows, weight.flatten(1)), x) if wanted[0] else None,
        matmul(rows.T, pixel_rows(x)).view_as(weight) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


def _forward(x: Tensor, *operands: Any, training: bool) -> tuple[Tensor, Tensor]:
    """The block's output, and in training the hidden map before its first Hardswish."""
    w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project, residual = operands
    if _fuses(x, w_expand.shape[0], w_project.shape[0], training):
        return _block(x, *operands, training)
    hidden = _pointwise(x, w_expand, b_expand)
    out = _pointwise(_hidden_forward(hidden, w_depthwise, b_depthwise), w_project, b_project)
    # Detached, the output is no longer a view, which a caller could not change in place.
    return (out if residual is None else out.add_(residual)).detach(), hidden


class _Block(torch.autograd.Function):
    """Saves one hidden map where stock PyTorch saves four."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        out, hidden = _forward(*operands, training=True)
        ctx.save_for_backward(*operands[:-1], hidden)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *operands, hidden = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        grad_residual = grad if wanted[7] else None
        if torch.is_grad_enabled():
            if not any(wanted[:7]):
                return *[None] * 7, grad_residual
            return *dispatch.reference_gradients(reference_mrb, operands, grad), grad_residual
        x, w_expand, _, w_depthwise, b_depthwise, w_project, _ = operands
        grad = to_channels_last(grad)
        grad_filtered = _pointwise_backward(grad, hidden, w_project, True, False, False)[0]
        filtered, grad_hidden, *middle = _hidden_backward(
            grad_filtered, hidden, w_depthwise, b_depthwise, wanted[5]
        )
        del grad_filtered
        filtered = filtered if wanted[5] else hidden
        return (
            *_pointwise_backward(grad_hidden, x, w_expand, *wanted[:2], False)[:2],
            *(found if want else None for found, want in zip(middle, wanted[2:5], strict=True)),
            *_pointwise_backward(grad, filtered, w_project, False, *wanted[5:7])[1:],
            grad_residual,
        )


class _Hidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        return _hidden_forward(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return dispatch.reference_gradients(reference_hidden, saved, grad)
        _, grad_hidden, _, grad_weight, grad_bias = _hidden_backward(grad, *saved, False)
        return grad_hidden, grad_weight, grad_bias if ctx.needs_input_grad[2] else None


def _check_layer(x: Tensor, name: str, weight: Any, bias: Any, shape: tuple[Any, ...]) -> None:
    check_operand(_OP, f"w_{name}", weight, shape, x)
    if weight.numel() == 0:
        raise ValueError(f"{_OP}: w_{name} must not be empty, got shape {tuple(weight.shape)}")
    if bias is not None:
        check_operand(_OP, f"b_{name}", bias, weight.shape[:1], x)


def mrb_hidden(hidden: Tensor, w_depthwise: Tensor, b_depthwise: Tensor | None) -> Tensor:
    """The part of ``mrb`` between its 1x1 convolutions: Hardswish, depthwise 3x3, Hardswish."""
    hidden, w_depthwise, b_depthwise = dispatch.autocast(hidden, w_depthwise, b_depthwise)
    check_map(_OP, "hidden", hidden)
    _check_layer(hidden, "depthwise", w_depthwise, b_depthwise, (hidden.shape[1], 1, 3, 3))
    if not dispatch.runs_native("mrb_hidden_forward", hidden):
        return reference_hidden(hidden, w_depthwise, b_depthwise)
    return in_layout_of(hidden, _Hidden.apply(to_channels_last(hidden), w_depthwise, b_depthwise))


def mrb(
    x: Tensor,
    w_expand: Tensor,
    b_expand: Tensor | None,
    w_depthwise: Tensor,
    b_depthwise: Tensor | None,
    w_project: Tensor,
    b_project: Tensor | None,
    residual: Tensor | None = None,
) -> Tensor:
    """``project(hardswish(depthwise(hardswish(expand(x))))) + residual``.

    Training saves one hidden map where stock PyTorch saves four.

    Args:
        x: (N, in, H, W). The output keeps its memory format; channels-last is the faster.
        w_expand: (hidden, in, 1, 1).
        b_expand: (hidden,). Any bias may be None.
        w_depthwise: (hidden, 1, 3, 3), applied with a padding of 1.
        b_depthwise: (hidden,).
        w_project: (out, hidden, 1, 1).
        b_project: (out,).
        residual: (N, out, H, W).
    """
    given = x, w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project, residual
    if widening_wins(*given, multiplies=_SET_UP_MULTIPLIES):
        return widened(mrb, *given)
    x, *operands = dispatch.autocast(*given)
    w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project, residual = operands
    check_map(_OP, "x", x)
    _check_layer(x, "expand", w_expand, b_expand, ("hidden", x.shape[1], 1, 1))
    _check_layer(x, "depthwise", w_depthwise, b_depthwise, (w_expand.shape[0], 1, 3, 3))
    _check_layer(x, "project", w_project, b_project, ("out", w_expand.shape[0], 1, 1))
    if residual is not None:
        check_operand(_OP, "residual", residual, (x.shape[0], w_project.shape[0], *x.shape[2:]), x)

    if not dispatch.runs_native("mrb_hidden_forward", x):
        return reference_mrb(x, *operands)
    interleaved = to_channels_last(x)
    if dispatch.needs_grad(x, *operands):
        return in_layout_of(x, _Block.apply(interleaved, *operands))
    return in_layout_of(x, _forward(interleaved, *operands, training=False)[0])
