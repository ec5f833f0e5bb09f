"""A depthwise 3x3 and a 1x1 convolution of an enlarged map that is joined with a skip map."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from mbaops.fusion.eligibility import (
    geometry_of,
    is_depthwise,
    is_pointwise,
    prepared_of,
    takes,
)
from mbaops.fusion.fold import folded_parameters
from mbaops.fusion.groups import run_epilogue, run_groups
from mbaops.fusion.matcher import Group, match
from mbaops.ops import dense_conv, depthwise, dispatch
from mbaops.ops.mrb_tiles import SAME_3X3
from mbaops.ops.prepared import derived
from mbaops.ops.resize import as_taps, resize_taps
from mbaops.reference.epilogue import NO_EPILOGUE, with_bias
from mbaops.reference.geometry import POINTWISE
from mbaops.selection.choice import Candidate, Choice


def _split_weights(filters: Tensor, mixing: Group, channels: int) -> tuple[Any, ...]:
    """Both layers as the taps of the first channels, their weights for the others, and the bias."""
    weight, bias = folded_parameters(mixing)
    taps = as_taps(weight[:, :channels] * filters[:channels, 0])
    return taps, filters[channels:], weight[:, channels:].contiguous(), bias


def _by_taps(groups: Sequence[Group], context: Tensor, skip: Tensor, align_corners: bool) -> Tensor:
    spatial, mixing, *others = groups
    conv, folds = mixing.conv, mixing.has_fixed_norm()
    sources = [spatial.conv.weight, conv.weight, conv.bias]
    if folds and mixing.norm is not None:
        sources += [*mixing.norm.parameters(), *mixing.norm.buffers()]
    folded = mixing if folds else Group(conv)
    split = partial(_split_weights, spatial.conv.weight, folded, context.shape[1])
    # What is kept under one name must not depend on anything but its sources.
    name = "taps", context.shape[1], None if folded.norm is None else folded.norm.eps
    prepared = prepared_of(conv)
    taps, filters, weight, bias = derived(prepared, name, split, *sources)
    tapped = dense_conv.run(context, taps, prepared=prepared)
    total = resize_taps(tapped, skip.shape[2:], align_corners)
    skip = depthwise.run(skip, filters, SAME_3X3, NO_EPILOGUE, prepared_of(spatial.conv))
    ending = mixing._replace(norm=None).epilogue(weight.shape[0], bias=bias)
    out = dense_conv.run(
        skip, weight, POINTWISE, ending if folds else with_bias(bias), total, prepared
    )
    return run_groups(others, out if folds else run_epilogue(mixing, [out], True), True)


_CHOICE = Choice(
    "separable_decoder",
    lambda *_: None,
    taps=Candidate(_by_taps, "resize_taps", lambda p: p.float32 and p.nhwc),
)


def run_separable(
    layers: nn.Module, context: Tensor, skip: Tensor, align_corners: bool
) -> Tensor | None:
    """``layers(cat([resize(context, skip's size), skip], 1))``, or None if that is as fast."""
    groups = match([layers])
    if len(groups) < 2 or groups[0].norm is not None or groups[0].activation:
        return None
    spatial, mixing = groups[0].conv, groups[1].conv
    if spatial is None or mixing is None or not (is_depthwise(spatial) and is_pointwise(mixing)):
        return None
    channels = context.shape[1] + skip.shape[1]
    fits = (
        geometry_of(spatial) == SAME_3X3
        and spatial.bias is None
        and spatial.weight.shape == (channels, 1, 3, 3)
        and mixing.weight.shape[1] == channels
        and context.shape[0] == skip.shape[0]
        and all([takes(conv.weight, x) for conv in (spatial, mixing) for x in (context, skip)])
    )
    if not fits:
        return None
    chosen = _CHOICE.pick(
        skip,
        dispatch.needs_grad(context, skip, mixing.weight),
        dtype=dispatch.compute_dtype(context),
        operand=context.shape,
    )
    return chosen(groups, context, skip, align_corners)
