"""Matrix products, on our own kernels in float32 on the CPU, or on torch's BLAS."""

from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import needs_reference
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.prepared import Prepared, packed
from mbaops.reference.epilogue import with_bias
from mbaops.reference.linear import linear as reference_linear
from mbaops.selection.choice import Candidate, Choice, Run


def _stock(a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, _: Any = None) -> Tensor:
    return reference_linear(a, b.T, bias, residual)


def _kernel(name: str) -> Candidate:
    kernel = dispatch.define(
        f"{name}(Tensor a, Tensor b, Tensor? packed, Tensor? residual, {EPILOGUE}) -> Tensor",
        lambda a, b, *_: a.new_empty(a.shape[0], b.shape[1]),
        lambda a, b, *_, out_shape: 2 * a[0] * a[1] * b[1],
    )

    def run(a: Tensor, b: Tensor, bias: Any, residual: Any, prepared: Prepared | None) -> Tensor:
        panels = None if prepared is None else packed(prepared, b.T)
        return kernel(a, b, panels, residual, *with_bias(bias).kernel_arguments())

    return Candidate(run, name, lambda p: p.float32 and p.out_channels > 0)


_CHOICE = Choice("matmul", _stock, gemm=_kernel("gemm"), gemm_paired=_kernel("gemm_paired"))


def _pick(a: Tensor, columns: int) -> Run:
    return _CHOICE.pick(a, out_channels=columns, traits=() if a.stride(1) == 1 else ("transposed",))


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Any = None) -> Tensor:
    """``a @ b + bias + residual`` on matrices of any strides, without autograd or checks."""
    return _pick(a, b.shape[1])(a, b, bias, residual, None)


def _product(
    product: Run, x: Tensor, weight: Tensor, bias: Any, residual: Any, prepared: Any
) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    residual = None if residual is None else residual.reshape(-1, weight.shape[0])
    out = product(rows, weight.T, bias, residual, prepared)
    # Detached, the result is no longer a view, which a caller could not always change in place.
    return out if x.dim() == 2 else out.view(*x.shape[:-1], weight.shape[0]).detach()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Run, x: Tensor, weight: Tensor, bias: Any, residual: Any
    ) -> Tensor:
        # Each operand is needed only for the gradient of the other.
        _, want_x, want_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if want_weight else None, weight if want_x else None)
        return _product(product, x, weight, bias, residual, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, want_x, want_weight, want_bias, want_residual = ctx.needs_input_grad
        product: Any = torch.mm if needs_reference(grad) else matmul
        rows = grad.reshape(-1, grad.shape[-1]).contiguous()
        return (
            None,
            product(rows, weight).view(*grad.shape[:-1], -1) if want_x else None,
            product(rows.T, x.reshape(-1, x.shape[-1])) if want_weight else None,
            rows.sum(0) if want_bias else None,
            grad if want_residual else None,
        )


def run(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    residual: Any = None,
    prepared: Prepared | None = None,
) -> Tensor:
    """``F.linear(x, weight, bias) + residual``, for a weight of any strides."""
    x, weight, bias, residual = dispatch.autocast(x, weight, bias, residual)
    columns, depth = weight.shape
    shape, traits = (x.numel() // max(depth, 1), depth), ("frozen",) if prepared else ()
    product = _CHOICE.pick(x, shape=shape, out_channels=columns, traits=traits)
    if product is _stock:
        return reference_linear(x, weight, bias, residual)
    if dispatch.needs_grad(x, weight, bias, residual):
        return _Linear.apply(product, x, weight, bias, residual)
    return _product(product, x, weight, bias, residual, prepared)
