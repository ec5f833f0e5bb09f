"""A whole ESP block: the reducing convolution, the pyramid and the epilogue."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mbaops.ops import dispatch, esp_pyramid, narrow_conv
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import in_layout_of
from mbaops.ops.narrow_fan import fan_out
from mbaops.ops.tf32 import precision_traits
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.esp_pyramid import RATES
from mbaops.reference.geometry import POINTWISE, ConvGeometry
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.defaults.espnet import has_tensor_cores
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

#: The geometry of the reducing convolution, by the size of its window.
GEOMETRIES = {1: POINTWISE, 3: ConvGeometry(2, 2, 1, 1)}


def _width(reduce: Tensor, arms: Sequence[Tensor]) -> int:
    return arms[0].shape[0] + (len(RATES) - 1) * reduce.shape[0]


def _fake(x: Tensor, reduce: Tensor, arms: list[Tensor], *_: Any) -> Tensor:
    size = GEOMETRIES[int(reduce.shape[2])].output_size(x.shape, reduce.shape)
    return x.new_empty((x.shape[0], _width(reduce, arms), *size))


_fused = dispatch.define(
    f"esp_block(Tensor x, Tensor filter, Tensor[] weights, bool residual, {EPILOGUE}) -> Tensor",
    _fake,
    lambda x, reduce, arms, *_, out_shape: (
        2 * math.prod((x[0], *out_shape[2:])) * sum(map(math.prod, (reduce, *arms)))
    ),
)


def _in_parts(x: Tensor, reduce: Tensor, arms: Any, residual: bool, epilogue: Epilogue) -> Tensor:
    geometry = GEOMETRIES[int(reduce.shape[2])]
    reduced = narrow_conv.run([x], reduce, geometry.stride_h, geometry.padding_h)
    return esp_pyramid.run(reduced, arms, x if residual else None, epilogue)


def _on_tensor_cores(
    x: Tensor, reduce: Tensor, arms: Any, residual: bool, epilogue: Epilogue
) -> Tensor:
    if not (
        epilogue.batch_statistics or dispatch.needs_grad(x, reduce, *arms, *epilogue.tensors())
    ):
        out = _fused(x, reduce, list(arms), residual, *epilogue.kernel_arguments())
        return in_layout_of(x, out)
    if not residual:
        return _in_parts(x, reduce, arms, residual, epilogue)
    # The 1x1's backward kernel adds the residual's gradient, which saves three passes over a map.
    alias, reduced = fan_out(x, [reduce])
    return in_layout_of(x, esp_pyramid.run(reduced, arms, alias, epilogue))


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    reduce = draw.weight(*p.operand, wide="half_weight" not in p.traits)
    arms = esp_pyramid.draw_weights(p, draw, p.operand[0])
    epilogue = esp_pyramid.draw_epilogue(p, draw)
    return draw.map(), reduce, arms, "residual" in p.traits, epilogue


_CHOICE = Choice(
    "esp_block",
    _in_parts,
    _sample,
    tensor_cores=Candidate(_on_tensor_cores, "narrow_conv_mma_forward", has_tensor_cores),
)


def run(
    x: Tensor, reduce: Tensor, arms: Sequence[Tensor], residual: bool, epilogue: Epilogue
) -> Tensor:
    """`esp_pyramid.run` of the convolution of x with ``reduce``, which has one of `GEOMETRIES`.

    With ``residual``, x is added before the epilogue.
    """
    (x,) = dispatch.autocast(x)
    traits = ("separable",) * (len(arms) > len(RATES)) + ("residual",) * residual
    chosen = _CHOICE.pick(
        x,
        dispatch.needs_grad(x, reduce, arms[0]),
        operand=reduce.shape,
        geometry=GEOMETRIES[int(reduce.shape[2])],
        out_channels=_width(reduce, arms),
        traits=traits + precision_traits(x, reduce),
    )
    return chosen(x, reduce, arms, residual, epilogue)
