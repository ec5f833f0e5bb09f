"""Multi-head attention: our own kernel in float32 on the CPU, or torch's."""

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.checks import check_int, check_map, check_operand
from mbaops.reference.attention import attention as reference_attention
from mbaops.selection.choice import Candidate, Choice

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


def _training_forward(heads: int, query: Tensor, key_value: Tensor) -> tuple[Tensor, list[Tensor]]:
    out, log_sum = _forward(query, key_value, heads)
    return out, [query, key_value, out, log_sum]


def _training_reference(heads: int, query: Tensor, key_value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):  # torch's fused kernels have no second derivative
        return reference_attention(query, key_value, heads)


_training = differentiable(
    "Attention",
    _training_forward,
    lambda heads, wanted, grad, *saved: _backward(grad, *saved, heads),
    _training_reference,
)


def _on_kernel(query: Tensor, key_value: Tensor, heads: int) -> Tensor:
    if dispatch.needs_grad(query, key_value):
        return _training(heads, query, key_value)
    return _forward(query, key_value, heads)[0]


_CHOICE = Choice(
    "attention",
    reference_attention,
    kernel=Candidate(_on_kernel, "attention_forward", lambda p: p.float32 and 0 not in p.operand),
)


def attention(query: Tensor, key_value: Tensor, heads: int) -> Tensor:
    """``softmax(q @ k.T / sqrt(C / heads)) @ v`` for each head, joined again as (N, L, C).

    Args:
        query: (N, L, C).
        key_value: (N, S, 2 * C), each token's key and then its value.
        heads: a divisor of C.
    """
    query, key_value = dispatch.autocast(query, key_value)
    check_map("attention", "query", query, "N, L, C")
    batch, _, channels = query.shape
    check_operand("attention", "key_value", key_value, (batch, "S", 2 * channels), query)
    if channels % check_int("attention", "heads", heads, 1):
        raise ValueError(f"attention: heads must divide the {channels} channels, got {heads}")
    training = dispatch.needs_grad(query, key_value)
    return _CHOICE.pick(query, training, operand=(key_value.shape[1], heads))(
        query, key_value, heads
    )
