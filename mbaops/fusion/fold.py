"""Folds a BatchNorm's running statistics into the convolution before it."""

import copy
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.fusion.matcher import Group, layers_inside, match


def folded_parameters(group: Group) -> tuple[Tensor, Any]:
    """The weight and bias of one convolution that also does the work of the group's fixed norm."""
    weight, bias, norm = group.conv.weight, group.conv.bias, group.norm
    if norm is None:
        return weight, bias
    scale = torch.rsqrt(
        norm.running_var.to(torch.promote_types(weight.dtype, torch.float32)) + norm.eps
    )
    scale = scale if norm.weight is None else scale * norm.weight
    shift = (-norm.running_mean if bias is None else bias - norm.running_mean) * scale
    shift = shift if norm.bias is None else shift + norm.bias
    return (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype), shift.to(weight.dtype)


def fold_norms(parent: nn.Module, names: Iterable[str]) -> None:
    """Folds the norms among children that run in this order, each reading only the one before it.

    A folded convolution is a copy, since other modules may share the original.
    """
    for first, second in pairwise(names):
        conv, norm = parent.get_submodule(first), parent.get_submodule(second)
        group = next(iter(match([conv, norm])), Group())
        if group.conv is not conv or group.norm is not norm or not group.has_fixed_norm():
            continue
        if type(conv.weight) is not nn.Parameter:
            continue
        folded = copy.deepcopy(conv)
        folded.weight, folded.bias = map(nn.Parameter, folded_parameters(group))
        rest = [layer for layer in layers_inside(norm) if match([layer])] or [nn.Identity()]
        parent.set_submodule(first, folded)
        parent.set_submodule(second, rest[0] if len(rest) == 1 else nn.Sequential(*rest))
