"""Matrix products: our own kernel for fp32 on the CPU, torch's BLAS everywhere else."""

from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.checks import check_operand
from mbaops.reference.linear import linear as reference_linear

_gemm = dispatch.define(
    "gemm(Tensor a, Tensor b, Tensor? bias, Tensor? residual, bool relu) -> Tensor",
    lambda a, b, *_: a.new_empty(a.shape[0], b.shape[1]),
    lambda a, b, *_, out_shape: 2 * a[0] * a[1] * b[1],
)

# Fewer rows do not repay packing, fewer columns leave most of a vector empty, and fewer multiplies
# do not repay the call. A weight that outgrows the cache is packed as fast as it can be read.
_LEAST_ROWS, _LEAST_COLS, _LEAST_MULTIPLIES, _LARGE_WEIGHT = 12, 8, 1 << 20, 1 << 19


def gemm_wins(x: Tensor, rows: int, cols: int, depth: int) -> bool:
    """Whether our kernel takes this product of ``x``."""
    return (
        x.dtype == torch.float32
        and dispatch.runs_native("gemm", x)
        and rows >= (2 if cols * depth >= _LARGE_WEIGHT else _LEAST_ROWS)
        and cols >= _LEAST_COLS
        and rows * cols * depth >= _LEAST_MULTIPLIES
    )


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """``relu(a @ b + bias + residual)`` on matrices of any strides, without autograd or checks."""
    if gemm_wins(a, a.shape[0], b.shape[1], a.shape[1]):
        return _gemm(a, b, bias, residual, relu)
    if a.is_cpu and a.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):  # the backward pass of a widened layer
            return matmul(a, b, bias, residual, relu)
    out = reference_linear(a, b.T, bias, residual)
    return out.relu_() if relu else out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _gemm(x, weight.T, bias, residual, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        want_x, want_weight, want_bias, want_residual = ctx.needs_input_grad
        product: Any = torch.mm if torch.is_grad_enabled() else matmul
        grad = grad.contiguous()
        return (
            product(grad, weight) if want_x else None,
            product(grad.T, x) if want_weight else None,
            grad.sum(0) if want_bias else None,
            grad if want_residual else None,
        )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """``F.linear(x, weight, bias) + residual``.

    Args:
        x: (..., in).
        weight: (out, in), with any strides.
        bias: (out,).
        residual: (..., out).
    """
    x, weight, bias, residual = dispatch.autocast(x, weight, bias, residual)
    check_operand("linear", "weight", weight, ("out", x.shape[-1]), x)
    cols, depth = weight.shape
    shape = (*x.shape[:-1], cols)
    if bias is not None:
        check_operand("linear", "bias", bias, (cols,), x)
    if residual is not None:
        check_operand("linear", "residual", residual, shape, x)
    if depth == 0 or not gemm_wins(x, x.numel() // depth, cols, depth):
        return reference_linear(x, weight, bias, residual)
    x = x.reshape(-1, depth)
    residual = None if residual is None else residual.reshape(-1, cols)
    if dispatch.needs_grad(x, weight, bias, residual):
        return _Linear.apply(x, weight, bias, residual).view(shape)
    return _gemm(x, weight.T, bias, residual, False).view(shape)
