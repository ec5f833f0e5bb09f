"""The ESP pyramid: five dilated arms, running sums, concat, residual, norm and activation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch, norm_act
from mbaops.ops.autograd import differentiable
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import in_layout_of
from mbaops.ops.tf32 import precision_traits, uses_tf32
from mbaops.reference.activation import PRELU, SILU
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.esp_pyramid import RATES
from mbaops.reference.esp_pyramid import esp_pyramid as reference_pyramid
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_OP = "esp_pyramid"
_ARMS = len(RATES)


def _output_shape(x: Tensor, weights: Sequence[Tensor]) -> tuple[int, int, int, int]:
    n, channels, h, w = x.shape
    return n, weights[0].shape[0] + (_ARMS - 1) * channels, h, w


def _fake_backward(grad: Tensor, x: Tensor, weights: list[Tensor], tf32: bool) -> list[Tensor]:
    dtype = dispatch.accumulator(x.dtype)
    return [x.new_empty(x.shape), *(x.new_empty(weight.shape, dtype=dtype) for weight in weights)]


def _flops(x: Sequence[int], weights: Sequence[Sequence[int]]) -> int:
    return 2 * x[0] * x[2] * x[3] * sum(math.prod(weight) for weight in weights)


def _define(name: str) -> tuple[Any, Any]:
    forward = dispatch.define(
        f"{name}_forward(Tensor x, Tensor[] weights, Tensor? residual, {EPILOGUE},"
        " bool tf32) -> Tensor",
        lambda x, weights, *_: x.new_empty(_output_shape(x, weights)),
        lambda x, weights, *_, out_shape: _flops(x, weights),
    )
    backward = dispatch.define(
        f"{name}_backward(Tensor grad, Tensor x, Tensor[] weights, bool tf32) -> Tensor[]",
        _fake_backward,
        lambda grad, x, weights, _, out_shape: 2 * _flops(x, weights),
    )
    return forward, backward


_direct_forward, _direct_backward = _define("esp_pyramid")
_winograd_forward, _winograd_backward = _define("esp_pyramid_winograd")


def forward(
    x: Tensor, weights: Any, residual: Any, epilogue: Epilogue = NO_EPILOGUE, winograd: bool = False
) -> Tensor:
    """The kernel, without checks or autograd."""
    op = _winograd_forward if winograd else _direct_forward
    return op(x, list(weights), residual, *epilogue.kernel_arguments(), uses_tf32(x))


def backward(
    grad: Tensor, x: Tensor, weights: Sequence[Tensor], winograd: bool = False
) -> list[Tensor]:
    """The gradient of ``x``, then those of the weights."""
    op = _winograd_backward if winograd else _direct_backward
    return op(grad, x, list(weights), uses_tf32(x))


def reference(x: Tensor, weights: Any, residual: Any, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
    """Stock PyTorch, with the weights in one list as the kernels take them."""
    return reference_pyramid(x, weights[:_ARMS], weights[_ARMS:], residual, epilogue)


_training = differentiable(
    "EspPyramid",
    lambda winograd, residual, x, *weights: (
        forward(x, weights, residual, NO_EPILOGUE, winograd),
        (None, x, *weights),
    ),
    lambda winograd, wanted, grad, _, x, *weights: (grad, *backward(grad, x, weights, winograd)),
    lambda _, residual, x, *weights: reference(x, weights, residual),
)


def _recomputing_forward(settings: Epilogue, *inputs: Any) -> Any:
    epilogue, residual, x, *weights = norm_act.unflatten(settings, inputs)
    out, mean, variance = norm_act.forward([forward(x, weights, residual)], epilogue)
    used = norm_act.with_statistics(epilogue, mean, variance)
    return (out, mean, variance), (*used.tensors(), residual, x, *weights)


def _recomputing_backward(settings: Epilogue, wanted: Any, grad: Tensor, *saved: Any) -> Any:
    epilogue, residual, x, *weights = norm_act.unflatten(settings, saved)
    *of_epilogue, _, grad = norm_act.backward(grad, [forward(x, weights, residual)], epilogue)
    return *of_epilogue, grad, *backward(grad, x, weights)


def _recomputing_reference(settings: Epilogue, *inputs: Any) -> Tensor:
    epilogue, residual, x, *weights = norm_act.unflatten(settings, inputs)
    return reference(x, weights, residual, norm_act.with_statistics(epilogue, None, None))


_recomputing = differentiable(
    "RecomputingEspPyramid",
    _recomputing_forward,
    _recomputing_backward,
    _recomputing_reference,
    statistics=True,
)


def _stock(x: Tensor, weights: Any, residual: Any, epilogue: Epilogue) -> Tensor:
    return norm_act.finish(reference(x, weights, residual), epilogue)


def _on_kernel(
    x: Tensor, weights: Any, residual: Any, epilogue: Epilogue, winograd: bool = False
) -> Tensor:
    if epilogue.batch_statistics or dispatch.needs_grad(x, residual, *weights, *epilogue.tensors()):
        return in_layout_of(
            x, norm_act.finish(_training(winograd, residual, x, *weights), epilogue)
        )
    return in_layout_of(x, forward(x, weights, residual, epilogue, winograd))


def _by_winograd(x: Tensor, weights: Any, residual: Any, epilogue: Epilogue) -> Tensor:
    return _on_kernel(x, weights, residual, epilogue, True)


def _recompute(x: Tensor, weights: Any, residual: Any, epilogue: Epilogue) -> Tensor:
    """Computes the arms' sum again in the backward pass, in place of keeping it."""
    return in_layout_of(x, norm_act.apply(_recomputing, epilogue, residual, x, *weights))


def draw_weights(p: Problem, draw: Draw, channels: int) -> list[Tensor]:
    """A sample's weights, for arms that read so many channels.

    They are views of one tensor, since a narrow arm's few gradients may be near zero by chance.
    """
    first, separable = p.out_channels - (_ARMS - 1) * channels, "separable" in p.traits
    side = 1 if separable else 3
    shapes = [(channels if i else first, channels, side, side) for i in range(_ARMS)]
    shapes += [(channels, 1, 3, 3)] * _ARMS * separable
    sizes, wide = [math.prod(shape) for shape in shapes], "half_weight" not in p.traits
    joined = draw.vector(sum(sizes), 0, wide, 1 / 3 if separable else (9 * channels) ** -0.5)
    with torch.enable_grad():
        return list(map(Tensor.view, joined.split(sizes), shapes))


def draw_epilogue(p: Problem, draw: Draw) -> Epilogue:
    """In training `norm_act` applies it, and a smooth one keeps rounding out of the gradients."""
    return draw.epilogue(p.out_channels, SILU if p.training else PRELU)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    residual = draw.map(p.out_channels) if "residual" in p.traits else None
    epilogue = draw_epilogue(p, draw) if "norm" in p.traits else NO_EPILOGUE
    return draw.map(), draw_weights(p, draw, p.channels), residual, epilogue


_CHOICE = Choice(
    _OP,
    _stock,
    _sample,
    kernel=Candidate(_on_kernel, "esp_pyramid_forward"),
    winograd=Candidate(
        _by_winograd,
        "esp_pyramid_winograd_forward",
        lambda p: "separable" not in p.traits and p.dtype != torch.float64,
    ),
    recompute=Candidate(_recompute, "esp_pyramid_forward", lambda p: p.training),
)


def trains_by_winograd(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether `run` would choose Winograd's algorithm to train a residual block on ``x``."""
    traits = ("separable",) * (len(weights) > _ARMS) + ("norm", "residual")
    shape = x.shape[0], weights[0].shape[1], *x.shape[2:]
    chosen = _CHOICE.pick(x, True, shape=shape, out_channels=x.shape[1], traits=traits)
    return chosen is _by_winograd


def run(
    x: Tensor, weights: Sequence[Tensor], residual: Tensor | None, epilogue: Epilogue
) -> Tensor:
    """``epilogue(cat([a1, a2, a2+a4, a2+a4+a8, a2+a4+a8+a16]) + residual)``, in the layout of x.

    Arm ``ad`` is a 3x3 convolution of x with dilation d. ``weights`` holds five of (C, C, 3, 3), or
    for separable arms five of (C, C, 1, 1) and then five of (C, 1, 3, 3). The first may have any
    number of outputs.
    """
    x, residual = dispatch.autocast(x, residual)
    traits = ("separable",) * (len(weights) > _ARMS) + ("norm",) * epilogue.has_norm()
    traits += ("residual",) * (residual is not None) + precision_traits(x, weights[0])
    training = dispatch.needs_grad(x, residual, *weights)
    chosen = _CHOICE.pick(x, training, out_channels=_output_shape(x, weights)[1], traits=traits)
    return chosen(x, weights, residual, epilogue)
