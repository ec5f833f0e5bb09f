"""Multi-head attention: our own kernel for fp32 on the CPU, torch's everywhere else."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mbaops.ops import dispatch
from mbaops.ops.checks import check_int, check_operand
from mbaops.reference.attention import attention as reference_attention

_forward = dispatch.define(
    "attention_forward(Tensor query, Tensor key_value, int heads) -> (Tensor, Tensor)",
    lambda q, kv, heads: (q.new_empty(q.shape), q.new_empty(q.shape[0], heads, q.shape[1])),
    lambda q, kv, heads, out_shape: 4 * q[0] * q[1] * q[2] * kv[1],
)
_backward = dispatch.define(
    "attention_backward(Tensor grad, Tensor query, Tensor key_value, Tensor out, Tensor log_sum,"
    " int heads) -> (Tensor, Tensor)",
    lambda grad, q, kv, *_: (q.new_empty(q.shape), kv.new_empty(kv.shape)),
    lambda grad, q, kv, *_, out_shape: 10 * q[0] * q[1] * q[2] * kv[1],
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key_value: Tensor, heads: int) -> Tensor:
        out, log_sum = _forward(query, key_value, heads)
        ctx.save_for_backward(query, key_value, out, log_sum)
        ctx.heads = heads
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *_backward(grad, *saved, ctx.heads), None
        with sdpa_kernel(SDPBackend.MATH):  # torch's fused kernels have no second derivative
            grads = dispatch.reference_gradients(
                lambda query, pairs: reference_attention(query, pairs, ctx.heads), saved[:2], grad
            )
        return *grads, None


def attention(query: Tensor, key_value: Tensor, heads: int) -> Tensor:
    """``softmax(q @ k.T / sqrt(C / heads)) @ v`` for each head, joined again as (N, L, C).

    Args:
        query: (N, L, C).
        key_value: (N, S, 2 * C), each token's key and then its value.
        heads: a divisor of C.
    """
    query, key_value = dispatch.autocast(query, key_value)
    check_operand("attention", "query", query, ("N", "L", "C"), query)
    batch, _, channels = query.shape
    check_operand("attention", "key_value", key_value, (batch, "S", 2 * channels), query)
    if channels % check_int("attention", "heads", heads, 1):
        raise ValueError(f"attention: heads must divide the {channels} channels, got {heads}")
    if (
        query.dtype != torch.float32
        or not dispatch.runs_native("attention_forward", query)
        or key_value.numel() == 0
    ):
        return reference_attention(query, key_value, heads)
    if dispatch.needs_grad(query, key_value):
        return _Attention.apply(query, key_value, heads)
    return _forward(query, key_value, heads)[0]
