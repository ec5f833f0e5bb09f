"""An ESP block as two kernels, and a stage of such blocks as one step of autograd."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import fusion
from mbaops._compat import children_of, own_parameters, parameters_of
from mbaops.fusion.eligibility import (
    geometry_of,
    is_map,
    is_unmodified,
    is_unmodified_pointwise,
    settings_of,
    takes,
)
from mbaops.fusion.matcher import Group, match
from mbaops.nn import esp as modules
from mbaops.ops import dispatch, esp_block, esp_pyramid
from mbaops.ops.esp_stage import Block, esp_stage
from mbaops.ops.layout import in_layout_of, to_nchw
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.reference.esp_pyramid import RATES, arm
from mbaops.reference.geometry import POINTWISE
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate, Form

_REDUCTIONS = [
    ((size, size), geometry.stride, geometry.padding, (1, 1), 1, "zeros")
    for size, geometry in esp_block.GEOMETRIES.items()
]


class FrozenArms(nn.Module):
    """A frozen block's arms as bare weights, which leaves no layers to inspect at each call."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        for i, weight in enumerate(weights):
            self.register_parameter(str(i), nn.Parameter(weight))

    def __iter__(self) -> Iterator[Callable[[Tensor], Tensor]]:
        weights = own_parameters(self)
        depthwise = weights[len(RATES) :]
        return iter(
            [partial(arm, i=i, weights=weights, depthwise=depthwise) for i in range(len(RATES))]
        )


def frozen_arms(module: Any) -> nn.Module:
    weights = _arm_weights(module)
    plain = weights and all([type(weight) is nn.Parameter for weight in weights])
    return FrozenArms(weights) if weights and plain else module.arms


def _arm_weights(module: Any) -> list[Tensor] | None:
    """The arms' dense or 1x1 weights, then any depthwise ones. None if an arm was changed."""
    arms = children_of(module)["arms"]
    if type(arms) is FrozenArms:
        return own_parameters(arms)
    convs = list(children_of(arms).values())
    groups = module.out_channels // len(RATES) if module.separable else 1
    built = [((3, 3), (1, 1), (rate, rate), (rate, rate), groups, "zeros") for rate in RATES]
    if module.separable:
        pairs = [[*children_of(c).values()] for c in convs if is_unmodified(c, nn.Sequential)]
        if len(pairs) != len(convs) or any([len(pair) != 2 for pair in pairs]):
            return None
        convs = [pair[1] for pair in pairs] + [pair[0] for pair in pairs]
        built = [((1, 1), (1, 1), (0, 0), (1, 1), 1, "zeros")] * len(RATES) + built
    found = [settings_of(conv) for conv in convs if is_unmodified(conv, nn.Conv2d)]
    if found != built or len(found) != len(convs):
        return None
    weights = [weight for weight, bias in map(parameters_of, convs) if bias is None]
    return weights if len(weights) == len(convs) else None


def _ending(module: Any) -> Group | None:
    """The norm and the activation, if the kernels can apply both."""
    children = children_of(module)
    groups = match([children["norm"], children["act"]])
    fused = len(groups) == 1 and groups[0].norm is children["norm"]
    return groups[0] if fused else None


def _pick(form: Form, module: Any, x: Tensor, training: bool) -> Any:
    reduce = children_of(module)["reduce"]
    return form.pick(
        x,
        training,
        geometry=(isinstance(reduce, nn.Conv2d) and geometry_of(reduce)) or POINTWISE,
        out_channels=module.out_channels // len(RATES),
        traits=("separable",) if module.separable else (),
    )


def _reducing_weight(reduce: Any, x: Tensor) -> Tensor | None:
    """None unless the first convolution is one of the two that a block is built with."""
    if not (is_unmodified(reduce, nn.Conv2d) and settings_of(reduce) in _REDUCTIONS):
        return None
    weight, bias = parameters_of(reduce)
    return weight if bias is None and weight.shape[1] == x.shape[1] and takes(weight, x) else None


def _in_nchw(module: Any, x: Tensor, weights: list[Tensor]) -> Tensor:
    nchw, reduce, ending = to_nchw(x), children_of(module)["reduce"], _ending(module)
    # On the CPU the block's op has no kernel of its own, and asking it would cost small maps time.
    weight = None if on_cpu(x) else _reducing_weight(reduce, x)
    if ending is not None and weight is not None:
        rows, columns = esp_block.GEOMETRIES[reduce.kernel_size[0]].output_size(
            x.shape, weight.shape
        )
        epilogue = ending.epilogue(module.out_channels, x.shape[0] * rows * columns)
        return in_layout_of(x, esp_block.run(nchw, weight, weights, module.residual, epilogue))
    reduced, residual = fusion.run_narrow(reduce, [nchw]), nchw if module.residual else None
    if ending is None:
        merged = esp_pyramid.run(reduced, weights, residual, NO_EPILOGUE)
        return in_layout_of(x, fusion.run([module.norm, module.act], merged))
    epilogue = ending.epilogue(module.out_channels, reduced.numel() // reduced.shape[1])
    return in_layout_of(x, esp_pyramid.run(reduced, weights, residual, epilogue))


_BLOCK = Form("esp", nchw=Candidate(_in_nchw, "esp_pyramid_forward"))


def block(module: Any, x: Tensor) -> Tensor | None:
    if (weights := _arm_weights(module)) is None:
        return None
    return _pick(_BLOCK, module, x, dispatch.needs_grad(x, weights[0]))(module, x, weights)


def _as_one_node(stage: Any, x: Tensor, parts: list[Any]) -> Tensor:
    (cast,), channels = dispatch.autocast(x), x.shape[1]
    blocks = [
        Block(ending.epilogue(channels, x.numel() // channels), *rest) for ending, *rest in parts
    ]
    return in_layout_of(x, esp_stage(to_nchw(cast), blocks))


_STAGE = Form("esp_stage", one_node=Candidate(_as_one_node, "narrow_conv_backward_in_place"))


def stage(blocks: Any, x: Tensor) -> Tensor | None:
    if not (torch.is_grad_enabled() and len(blocks) and is_map(x)):
        return None
    dtypes, parts = (dispatch.compute_dtype(x), dispatch.accumulator(x.dtype)), []
    for module in blocks:
        if not (is_unmodified(module, modules.ESP) and module.residual):
            return None
        reduce, ending, weights = module.reduce, _ending(module), _arm_weights(module)
        if not (
            ending is not None
            and weights
            and is_unmodified_pointwise(reduce)
            and reduce.bias is None
        ):
            return None
        if reduce.in_channels != x.shape[1] or reduce.weight.dtype not in dtypes:
            return None
        parts.append((ending, reduce.weight, weights))
    if not dispatch.needs_grad(x, blocks[0].reduce.weight):
        return None
    return _pick(_STAGE, blocks[0], x, True)(blocks, x, parts)
