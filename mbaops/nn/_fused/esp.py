"""An ESP block as two kernels, and a stage of such blocks as one step of autograd."""

from typing import Any

import torch
from torch import Tensor, nn

from mbaops import fusion
from mbaops._compat import children_of, parameters_of
from mbaops.fusion.eligibility import (
    is_map,
    is_unmodified,
    is_unmodified_pointwise,
)
from mbaops.fusion.matcher import Group, match
from mbaops.nn import esp as modules
from mbaops.ops import dispatch, esp_pyramid
from mbaops.ops.esp_stage import Block, esp_stage
from mbaops.ops.layout import in_layout_of, to_nchw
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.reference.esp_pyramid import RATES
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection.choice import Candidate, Form


def _arm_weights(module: Any) -> list[Tensor] | None:
    """The arms' dense or 1x1 weights, then any depthwise ones. None if an arm was changed."""
    weights, depthwise, width = [], [], module.out_channels // len(RATES)
    for arm, rate in zip(children_of(module)["arms"], RATES, strict=True):
        if not module.separable:
            weights.append(_weight_of(arm, 3, rate))
        elif (
            is_unmodified(arm, nn.Sequential) and len(convs := list(children_of(arm).values())) == 2
        ):
            depthwise.append(_weight_of(convs[0], 3, rate, width))
            weights.append(_weight_of(convs[1], 1, 1))
        else:
            return None
    weights += depthwise
    return None if any([weight is None for weight in weights]) else weights


def _weight_of(conv: Any, size: int, rate: int, groups: int = 1) -> Any:
    """None unless this is an unmodified convolution of this geometry, without a bias."""
    if not is_unmodified(conv, nn.Conv2d):
        return None
    (weight, bias), padding = parameters_of(conv), size // 2 * rate
    found = (
        conv.kernel_size,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.groups,
        conv.padding_mode,
    )
    built = (size, size), (1, 1), (padding, padding), (rate, rate), groups, "zeros"
    return weight if bias is None and found == built else None


def _ending(module: Any) -> Group | None:
    """The norm and the activation, if the kernels can apply both."""
    children = children_of(module)
    groups = match([children["norm"], children["act"]])
    fused = len(groups) == 1 and groups[0].norm is children["norm"]
    return groups[0] if fused else None


def _pick(form: Form, module: Any, x: Tensor, training: bool) -> Any:
    return form.pick(
        x,
        training,
        geometry=ConvGeometry(module.stride, module.stride),
        out_channels=module.out_channels // len(RATES),
        traits=("separable",) if module.separable else (),
    )


def _in_nchw(module: Any, x: Tensor, weights: list[Tensor]) -> Tensor:
    nchw = to_nchw(x)
    reduced = fusion.run_narrow(module.reduce, [nchw])
    residual, ending = nchw if module.residual else None, _ending(module)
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
