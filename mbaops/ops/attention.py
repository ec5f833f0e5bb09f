"""Multi-head attention: our own kernel in float32 on the CPU, or torch's."""

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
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


_on_kernel = differentiable(
    "Attention",
    _training_forward,
    lambda heads, wanted, grad, *saved: _backward(grad, *saved, heads),
    _training_reference,
)


_CHOICE = Choice(
    "attention",
    lambda heads, query, key_value: reference_attention(query, key_value, heads),
    kernel=Candidate(_on_kernel, "attention_forward", lambda p: p.float32 and 0 not in p.operand),
)


def attention(query: Tensor, key_value: Tensor, heads: int) -> Tensor:
    """``softmax(q @ k.T / sqrt(C / heads)) @ v`` for each head, joined again as (N, L, C).

    ``query`` is (N, L, C). ``key_value`` is (N, S, 2 * C), each token's key and then its value.
    """
    query, key_value = dispatch.autocast(query, key_value)
    training, operand = dispatch.needs_grad(query, key_value), (key_value.shape[1], heads)
    return _CHOICE.pick(query, training, operand=operand)(heads, query, key_value)
