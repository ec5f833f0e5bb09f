"""The keys of a pooling transformer: all levels pooled, filtered and joined together."""

from collections.abc import Sequence
from typing import Any, get_args

from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.layer_norm import kernel_parameters
from mbaops.ops.layout import to_nhwc
from mbaops.reference.pooled_levels import Pooling, shrunk
from mbaops.reference.pooled_levels import pooled_levels as reference_pooled_levels
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_POOLINGS = get_args(Pooling)
_MAX, _CONV = _POOLINGS.index("max"), _POOLINGS.index("conv")


def _tokens(shape: Sequence[int], ratios: Sequence[int]) -> int:
    return sum([shrunk(shape[2], ratio) * shrunk(shape[3], ratio) for ratio in ratios])


def _fake_forward(x: Tensor, parameters: Any, pooling: int, ratios: Any, training: bool) -> Any:
    batch, channels = x.shape[:2]
    pooled = batch, _tokens(x.shape, [r for r in ratios if r > 1 or pooling == _CONV]), channels
    rows = sum(parameter.numel() for parameter in parameters) // channels
    return (
        x.new_empty(batch, _tokens(x.shape, ratios), channels),
        x.new_empty(pooled),
        x.new_empty(pooled if training and pooling == _MAX else 0),
        x.new_empty(rows, channels, dtype=dispatch.accumulator(x.dtype)),
    )


def _flops(x: Sequence[int], pooling: int, ratios: Sequence[int]) -> int:
    taps = [9 + (pooling == _CONV) * ratio**2 for ratio in ratios]
    return 2 * x[0] * x[1] * sum(n * _tokens(x, [r]) for n, r in zip(taps, ratios, strict=True))


_forward = dispatch.define(
    "pooled_levels_forward(Tensor x, Tensor[] parameters, int pooling, int[] ratios, bool training)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_forward,
    lambda x, _, pooling, ratios, training, out_shape: _flops(x, pooling, ratios),
)
_backward = dispatch.define(
    "pooled_levels_backward(Tensor grad, Tensor x, Tensor[] parameters, Tensor pooled,"
    " Tensor argmax, Tensor table, int pooling, int[] ratios) -> Tensor[]",
    lambda grad, x, parameters, *_: [
        dispatch.new_map(x, x.shape, True),
        *(parameter.new_empty(parameter.shape) for parameter in parameters),
    ],
    lambda grad, x, *rest, out_shape: 2 * _flops(x, *rest[-2:]),
)


def _training_forward(options: Any, x: Tensor, *parameters: Tensor) -> Any:
    out, *kept = _forward(x, list(parameters), *options)
    return out, (x, *parameters, *kept)


def _training_backward(options: Any, wanted: Any, grad: Tensor, x: Tensor, *saved: Tensor) -> Any:
    return _backward(grad, x, list(saved[:-3]), *saved[-3:], *options[:2])


def _training_reference(options: Any, x: Tensor, *parameters: Tensor) -> Tensor:
    return reference_pooled_levels(x, parameters, _POOLINGS[options[0]], options[1])


_training = differentiable(
    "PooledLevels", _training_forward, _training_backward, _training_reference
)


def _on_kernel(x: Tensor, parameters: Any, pooling: Pooling, ratios: Sequence[int]) -> Tensor:
    options = _POOLINGS.index(pooling), list(ratios), dispatch.needs_grad(x, *parameters)
    return _training(options, to_nhwc(x), *kernel_parameters(x, parameters))


def _fits_kernel(p: Problem) -> Any:
    return len(p.operand) <= 8 and max(p.operand) <= 8 and max(p.size) < 1 << 15


def filter_sizes(pooling: str, ratios: Sequence[int]) -> list[int]:
    """The sizes of the depthwise filters, in the order in which `pooled_levels` takes them."""
    return [size for ratio in ratios for size in ((ratio, 3) if pooling == "conv" else (3,))]


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    (pooling,), parameters = p.traits, []
    for size in filter_sizes(pooling, p.operand):
        parameters += [draw.weight(p.channels, 1, size, size, wide=True), draw.vector(p.channels)]
    return draw.map(), parameters, pooling, p.operand


_CHOICE = Choice(
    "pooled_levels",
    reference_pooled_levels,
    _sample,
    kernel=Candidate(_on_kernel, "pooled_levels_forward", _fits_kernel),
)


def pooled_levels(
    x: Tensor, parameters: Sequence[Tensor], pooling: Pooling, ratios: Sequence[int]
) -> Tensor:
    """The pixels of ``p + depthwise3x3(p)``, for x shrunk by each ratio to p, as (N, tokens, C).

    ``parameters`` holds a weight (C, 1, k, k) and a bias (C,) for each of the `filter_sizes`.
    """
    training = dispatch.needs_grad(x, *parameters)
    chosen = _CHOICE.pick(x, training, operand=tuple(ratios), traits=(pooling,))
    return chosen(x, parameters, pooling, ratios)
