"""Groups that form an inverted residual block: a 1x1, a depthwise convolution and a 1x1.

The first 1x1 may be absent, and squeeze-and-excitation may come before the last.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import _compat
from mbaops.fusion.eligibility import (
    is_depthwise,
    is_pointwise,
    is_unmodified,
    prepared_of,
    takes,
    window_of,
)
from mbaops.fusion.groups import residual_fits, run_groups
from mbaops.fusion.matcher import Excitation, Group, match
from mbaops.ops import dispatch
from mbaops.ops.layout import in_layout_of, is_nhwc, to_nchw, to_nhwc
from mbaops.ops.mrb import is_standard, run_mrb
from mbaops.ops.mrb_tiles import ABSENT, KERNELS, SAME_3X3, Block, FusedConv
from mbaops.reference.activation import PRELU
from mbaops.reference.geometry import POINTWISE
from mbaops.selection.choice import Candidate, Choice


def _excitation_of(layer: Any) -> Excitation | None:
    if isinstance(layer, Excitation):
        return layer
    layers = _compat.excitation_layers(layer)
    return Excitation(*layers) if layers else None


def _middle(groups: Sequence[Group]) -> int:
    """Where the depthwise convolution stands in such a block, which is at 0 or 1."""
    return len(groups) - (3 if _excitation_of(groups[-2].called) else 2)


def is_bottleneck(groups: Sequence[Group]) -> bool:
    """Whether the groups are such a block."""
    if not 2 <= len(groups) <= 4 or (middle := _middle(groups)) not in (0, 1):
        return False
    depthwise, ends = groups[middle].conv, [group.conv for group in (*groups[:middle], groups[-1])]
    if depthwise is None or not is_depthwise(depthwise):
        return False
    return all([conv is not None and is_pointwise(conv) for conv in ends])


def _fused(group: Group, x: Tensor, channels: int, depthwise: bool = False) -> FusedConv | None:
    """None unless one pass computes the group from a map like x with so many channels."""
    conv = group.conv
    if conv is None or not (depthwise or is_pointwise(conv)):
        return None
    weight, _ = _compat.parameters_of(conv)
    if not takes(weight, x) or weight.shape[1] * conv.groups != channels or weight.shape[0] == 0:
        return None
    epilogue = group.conv_epilogue()
    return FusedConv(weight, epilogue, prepared_of(conv)) if epilogue else None


def _gate(excitation: Excitation, x: Tensor, channels: int) -> tuple[Any, ...] | None:
    """The last three fields of a `Block`, or None if the kernel cannot compute them."""
    first, last = match([excitation.squeeze, excitation.activation]), match([excitation.excite])
    if len(first) != 1 or len(last) != 1 or first[0].activation == PRELU or last[0].activation:
        return None
    squeeze, sigmoid = _fused(first[0], x, channels), excitation.sigmoid
    excite = squeeze and _fused(last[0], x, squeeze.weight.shape[0])
    if (
        not excite
        or excite.weight.shape[0] != channels
        or (first[0].norm, last[0].norm) != (None, None)
    ):
        return None
    if sigmoid is not torch.sigmoid and not is_unmodified(sigmoid, nn.Sigmoid, nn.Hardsigmoid):
        return None
    return squeeze, excite, isinstance(sigmoid, nn.Hardsigmoid)


def _block_of(groups: Sequence[Group], x: Tensor, channels: int) -> Block | None:
    """The groups as the kernels take them, or None if a layer needs a pass of its own."""
    middle, last = _middle(groups), groups[-1]
    expand = _fused(groups[0], x, channels) if middle else ABSENT
    if not expand or any([group.residual is not None for group in groups[:-1]]):
        return None
    hidden = expand.weight.shape[0] if middle else channels
    depthwise, project = _fused(groups[middle], x, hidden, True), _fused(last, x, hidden)
    excitation, window = _excitation_of(groups[-2].called), window_of(groups[middle].conv, x.shape)
    gate = _gate(excitation, x, hidden) if excitation else ()
    if not (depthwise and project and window) or gate is None:
        return None
    size = window.output_size(x.shape, depthwise.weight.shape)
    shape, dtype = (x.shape[0], project.weight.shape[0], *size), dispatch.compute_dtype(x)
    block = Block(expand, depthwise, project, *window, *gate)
    adds = last.residual is None or residual_fits(last, shape, dtype, _ends_in_nhwc(block, x))
    return block if adds and min(size) > 0 and block.fits_kernel() else None


def _ends_in_nhwc(block: Block, x: Tensor) -> bool:
    return is_nhwc(x) or is_nhwc(block.project.weight)


def _is_mrb(block: Block) -> bool:
    whole = block.expand.weight is not None and block.squeeze.weight is None
    is_3x3 = block.geometry == SAME_3X3 and block.depthwise.weight.shape[2:] == (3, 3)
    return whole and is_3x3 and is_standard(block[:3])


def mrb_layers(groups: Sequence[Group], x: Tensor, channels: int) -> list[FusedConv] | None:
    """The groups as `run_mrb` takes them, or None if they are another kind of block.

    The block's input is a map like x, but with so many channels.
    """
    block = _block_of(groups, x, channels)
    return list(block[:3]) if block and _is_mrb(block) else None


def _in_nhwc(groups: Sequence[Group], x: Tensor, strict: bool, _: Any) -> Tensor:
    nhwc, last = to_nhwc(x), groups[-1]
    if last.residual is x:
        groups = [*groups[:-1], last._replace(residual=nhwc)]
    return in_layout_of(x, run_groups(groups, nhwc, strict))


def _in_tiles(kernel: str) -> Candidate:
    def run(groups: Sequence[Group], x: Tensor, _: bool, block: Block) -> Tensor:
        nhwc, residual = to_nhwc(x), groups[-1].residual
        if residual is not None:
            residual = nhwc if residual is x else to_nhwc(residual)
        out, _ = KERNELS[kernel](nhwc, block, residual)
        return out if _ends_in_nhwc(block, x) else to_nchw(out)

    return Candidate(run, kernel, lambda p: p.float32 and not p.training and "block" in p.traits)


_CHOICE = Choice(
    "inverted_residual",
    lambda groups, x, strict, _: run_groups(groups, x, strict),
    nhwc=Candidate(_in_nhwc),
    mrb=Candidate(
        lambda groups, x, _, block: run_mrb(x, block[:3], groups[-1].residual),
        "mrb_hidden_forward",
        lambda p: "standard" in p.traits,
    ),
    tiles=_in_tiles("mrb_forward"),
    tiles_paired=_in_tiles("mrb_paired_forward"),
)


def run_bottleneck(groups: Sequence[Group], x: Tensor, strict: bool) -> Tensor:
    block, traits, training = _block_of(groups, x, x.shape[1]), [], torch.is_grad_enabled()
    if block:
        traits = ["block", "standard"] if _is_mrb(block) else ["block"]
    if block and training:
        layers = *block[:3], block.squeeze, block.excite
        tensors = [t for layer in layers for t in (layer.weight, *layer.epilogue.tensors())]
        training = dispatch.needs_grad(x, groups[-1].residual, *tensors)
    chosen = _CHOICE.pick(
        x,
        training,
        dtype=dispatch.compute_dtype(x),
        operand=_compat.parameters_of(groups[_middle(groups)].conv)[0].shape,
        geometry=block.geometry if block else POINTWISE,
        out_channels=groups[-1].conv.out_channels,
        traits=tuple(traits),
    )
    return chosen(groups, x, strict, block)
