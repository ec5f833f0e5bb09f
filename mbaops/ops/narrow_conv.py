"""Dense convolution for few channels, in NCHW, over several maps without concatenating them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbaops.ops import dispatch, linear, norm_act
from mbaops.ops.autograd import differentiable
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import in_layout_of
from mbaops.ops.tf32 import precision_traits
from mbaops.reference.activation import PRELU
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.geometry import POINTWISE, ConvGeometry
from mbaops.reference.narrow_conv import narrow_conv2d as reference_conv
from mbaops.reference.norm_act import concatenate
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.defaults.espnet import has_tensor_cores
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

#: The most maps that the CUDA kernels read or write.
MOST_PARTS = 8


class Options(NamedTuple):
    """How the maps are convolved. The result is cropped at the bottom and right to ``size``."""

    geometry: ConvGeometry
    transposed: bool
    size: Sequence[int] | None


def _fake_forward(parts: list[Tensor], *rest: Any) -> list[Tensor]:
    _, _, _, size, channels, *_ = rest
    return [parts[0].new_empty((parts[0].shape[0], count, *size)) for count in channels]


def _fake_backward(_: Any, parts: list[Tensor], weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, want_weight, want_parts = rest
    dtype = dispatch.accumulator(parts[0].dtype)
    return [
        weight.new_empty(weight.shape if want_weight else 0, dtype=dtype),
        *(dispatch.new_map(part, part.shape, False, want_parts) for part in parts),
    ]


def _flops(smaller_map: Sequence[int], weight: Sequence[int]) -> int:
    return 2 * math.prod((smaller_map[0], *smaller_map[2:], *weight))


def _define(name: str) -> tuple[Any, Any]:
    # The output is split into `channels`, and `addends` is empty or has a map to add to each piece.
    forward = dispatch.define(
        f"{name}_forward(Tensor[] parts, Tensor filter, int[] geometry, bool transposed,"
        f" SymInt[] size, SymInt[] channels, Tensor[] addends, {EPILOGUE}) -> Tensor[]",
        _fake_forward,
        lambda parts, weight, _, transposed, *rest, out_shape: _flops(
            (parts if transposed else out_shape)[0], weight
        ),
    )
    # This returns the gradient of the filter, then those of the maps plus any `addends`.
    backward = dispatch.define(
        f"{name}_backward(Tensor[] grads, Tensor[] parts, Tensor filter, int[] geometry,"
        " bool transposed, Tensor[] addends, bool want_filter, bool want_parts) -> Tensor[]",
        _fake_backward,
        lambda grads, parts, weight, _, transposed, addends, *wanted, out_shape: (
            sum(wanted) * _flops((parts if transposed else grads)[0], weight)
        ),
    )
    return forward, backward


direct_forward, direct_backward = _define("narrow_conv")
mma_forward, mma_backward = _define("narrow_conv_mma")
#: For a 1x1 of `epilogue(x)`: adds that map's gradient to `total`, and returns that of the filter.
backward_in_place = dispatch.define(
    "narrow_conv_backward_in_place(Tensor(a!) total, Tensor grad, Tensor x, Tensor filter,"
    f" {EPILOGUE}) -> Tensor",
    lambda _, grad, x, weight, *rest: x.new_empty(
        weight.shape, dtype=dispatch.accumulator(x.dtype)
    ),
    lambda _, grad, x, weight, *rest, out_shape: 2 * _flops(grad, weight),
)


def _reference(options: Options, weight: Tensor, *parts: Tensor) -> Tensor:
    (stride, _, padding, *_), transposed, size = options
    return reference_conv(parts, weight, stride, padding, transposed, size)


def _stock(parts: list[Tensor], weight: Tensor, options: Options, epilogue: Epilogue) -> Tensor:
    return norm_act.finish(_reference(options, weight, *parts), epilogue)


def _as_product(parts: list[Tensor], weight: Tensor, _: Options, epilogue: Epilogue) -> Tensor:
    x, (bias, rest) = concatenate(parts), epilogue.split_bias()
    bias = bias if bias is None else bias.to(x.dtype)
    out = linear.run(x.permute(0, 2, 3, 1), weight.flatten(1).to(x.dtype), bias).permute(0, 3, 1, 2)
    return norm_act.finish(in_layout_of(x, out), rest)


def _kernels(name: str, raw_forward: Any, raw_backward: Any, supports: Any) -> Candidate:
    def convolve(
        parts: Sequence[Tensor], weight: Tensor, options: Options, epilogue: Epilogue
    ) -> Tensor:
        channels = [weight.shape[1 if options.transposed else 0]]
        return raw_forward(
            list(parts), weight, *options, channels, [], *epilogue.kernel_arguments()
        )[0]

    def backward(
        options: Options, wanted: Any, grad: Tensor, weight: Tensor, *parts: Tensor
    ) -> Any:
        want_weight, *want_parts = wanted
        settings: Any = options.geometry, options.transposed, [], want_weight, any(want_parts)
        return raw_backward([grad], list(parts), weight, *settings)

    training = differentiable(
        "NarrowConv",
        lambda options, weight, *parts: (
            convolve(parts, weight, options, NO_EPILOGUE),
            (weight, *parts),
        ),
        backward,
        _reference,
    )

    def run(parts: list[Tensor], weight: Tensor, options: Options, epilogue: Epilogue) -> Tensor:
        if epilogue.batch_statistics or dispatch.needs_grad(weight, *parts, *epilogue.tensors()):
            return in_layout_of(
                parts[0], norm_act.finish(training(options, weight, *parts), epilogue)
            )
        return in_layout_of(parts[0], convolve(parts, weight, options, epilogue))

    return Candidate(run, f"{name}_forward", supports)


def _fits_direct(p: Problem) -> bool:
    return p.geometry.padding_h < p.window[0] <= 3 and p.geometry.stride_h <= 2


def _fits_winograd(p: Problem) -> bool:
    return (
        p.window == (3, 3) and p.geometry == ConvGeometry(1, 1, 1, 1) and p.dtype != torch.float64
    )


def _is_product(p: Problem) -> bool:
    """A matrix product would not use TF32."""
    return (
        p.window == (1, 1)
        and p.geometry == POINTWISE
        and not [t for t in p.traits if t in ("transposed", "cropped", "tf32")]
    )


def _fits_tensor_cores(p: Problem) -> bool:
    layer = p.window[0], p.geometry.stride_h, p.geometry.padding_h
    known = layer in ((1, 1, 0), (2, 2, 0), (3, 1, 1), (3, 2, 1))
    return known and has_tensor_cores(p) and "many" not in p.traits


def _whole_size(x: Tensor, weight: Tensor, geometry: ConvGeometry, transposed: bool) -> list[int]:
    stride, reach = geometry.stride_h, weight.shape[2] - 2 * geometry.padding_h
    return [
        (n - 1) * stride + reach if transposed else (n - reach) // stride + 1 for n in x.shape[2:]
    ]


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    transposed = "transposed" in p.traits
    outs, ins = p.operand[1::-1] if transposed else p.operand[:2]
    parts = [draw.map(count) for count in (p.channels, ins - p.channels) if count]
    weight = draw.weight(*p.operand, wide="half_weight" not in p.traits)
    options = Options(p.geometry, transposed, _whole_size(parts[0], weight, p.geometry, transposed))
    return parts, weight, options, NO_EPILOGUE if p.training else draw.epilogue(outs, PRELU)


_CHOICE = Choice(
    "narrow_conv",
    _stock,
    _sample,
    direct=_kernels("narrow_conv", direct_forward, direct_backward, _fits_direct),
    winograd=_kernels("narrow_conv_winograd", *_define("narrow_conv_winograd"), _fits_winograd),
    tensor_cores=_kernels("narrow_conv_mma", mma_forward, mma_backward, _fits_tensor_cores),
    matmul=Candidate(_as_product, "", _is_product),
)


def run(
    parts: Sequence[Tensor],
    weight: Tensor,
    stride: int = 1,
    padding: int = 0,
    transposed: bool = False,
    size: Sequence[int] | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """``epilogue(F.conv2d(cat(parts, dim=1), weight, None, stride, padding))``, or its transpose.

    The weight is square, in the maps' dtype or in float32. ``size`` crops the convolution's result
    at the bottom and right. The output keeps the memory format of the first part.
    """
    first, *_ = parts = [part for part in dispatch.autocast(*parts) if part.shape[1]]
    geometry = ConvGeometry(stride, stride, padding, padding)
    traits: tuple[str, ...] = (
        ("transposed",) if transposed else () if size is None else ("cropped",)
    )
    traits += ("many",) * (len(parts) > MOST_PARTS) + precision_traits(first, weight)
    training = dispatch.needs_grad(weight, *parts)
    chosen = _CHOICE.pick(first, training, operand=weight.shape, geometry=geometry, traits=traits)
    if chosen is not _stock:
        whole = _whole_size(first, weight, geometry, transposed)
        size = whole if size is None else (min(size[0], whole[0]), min(size[1], whole[1]))
    return chosen(parts, weight, Options(geometry, transposed, size), epilogue)
