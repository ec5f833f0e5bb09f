"""Three groups that form an inverted residual block: a 1x1, a depthwise convolution and a 1x1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops import _compat
from mbaops.fusion.eligibility import (
    geometry_of,
    is_depthwise,
    is_pointwise,
    is_same_3x3,
    prepared_of,
)
from mbaops.fusion.groups import can_add, run_groups
from mbaops.fusion.matcher import Group
from mbaops.ops import dispatch
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.mrb import FusedConv, is_standard, run_mrb
from mbaops.reference.activation import HARDSWISH
from mbaops.reference.geometry import POINTWISE
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem


def is_bottleneck(groups: Sequence[Group]) -> bool:
    """Whether the groups are such a block, perhaps with squeeze-and-excitation before its end."""
    if len(groups) != 3 and not (len(groups) == 4 and _compat.keeps_layout(groups[2].called)):
        return False
    expand, middle, project = groups[0].conv, groups[1].conv, groups[-1].conv
    if expand is None or middle is None or project is None:
        return False
    return is_pointwise(expand) and is_pointwise(project) and is_depthwise(middle)


def mrb_layers(groups: Sequence[Group], x: Tensor) -> list[FusedConv] | None:
    """The groups as the MRB's kernels take them, or None if they are another kind of block."""
    expand, middle, *_, project = groups
    adds_inside = expand.residual is not None or middle.residual is not None
    if len(groups) != 3 or adds_inside or not (is_same_3x3(middle.conv) and can_add(project, x)):
        return None
    layers = []
    for group in groups:
        if not (epilogue := group.conv_epilogue()):
            return None
        layers.append(FusedConv(group.conv.weight, epilogue, prepared_of(group.conv)))
    return layers


def _in_nhwc(groups: Sequence[Group], x: Tensor, strict: bool, _: Any) -> Tensor:
    nhwc, last = to_nhwc(x), groups[-1]
    if last.residual is x:
        groups = [*groups[:-1], last._replace(residual=nhwc)]
    return in_layout_of(x, run_groups(groups, nhwc, strict))


def _fits_mrb(p: Problem) -> bool:
    in_cpu_inference = p.float32 and not (p.cuda or p.training)
    return "standard" in p.traits or ("mrb" in p.traits and in_cpu_inference)


_CHOICE = Choice(
    "inverted_residual",
    lambda groups, x, strict, _: run_groups(groups, x, strict),
    nhwc=Candidate(_in_nhwc),
    mrb=Candidate(
        lambda groups, x, _, layers: run_mrb(x, layers, groups[-1].residual),
        "mrb_hidden_forward",
        _fits_mrb,
    ),
)


def run_bottleneck(groups: Sequence[Group], x: Tensor, strict: bool) -> Tensor:
    expand, middle, *_, project = groups
    layers, traits, training = mrb_layers(groups, x), [], torch.is_grad_enabled()
    if layers:
        traits = ["standard" if is_standard(layers) else "mrb"]
        traits += ["hardswish"] * (expand.activation == middle.activation == HARDSWISH)
        tensors = [t for layer in layers for t in (layer.weight, *layer.epilogue.tensors())]
        training = training and dispatch.needs_grad(x, project.residual, *tensors)
    chosen = _CHOICE.pick(
        x,
        training,
        dtype=dispatch.compute_dtype(x),
        operand=expand.conv.weight.shape,
        geometry=geometry_of(middle.conv) or POINTWISE,
        out_channels=project.conv.out_channels,
        traits=tuple(traits),
    )
    return chosen(groups, x, strict, layers)
