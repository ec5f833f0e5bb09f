"""The decoder in inference, with each of its nine taps applied before the context is enlarged."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbaops.fusion.eligibility import PREPARED, is_same_3x3, prepared_of
from mbaops.fusion.fold import folded_parameters
from mbaops.fusion.matcher import Group, match
from mbaops.nn._fused.exporting import exports_forms
from mbaops.ops import dense_conv, dispatch
from mbaops.ops.prepared import derived
from mbaops.ops.resize import as_taps, resize_taps
from mbaops.reference.activation import RELU
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection.choice import Candidate, Form


def _enlarge(taps: Tensor, size: int) -> Tensor:
    """Resizes axis 1 of (outer, length, inner, 3, C), and sums the three taps at their offsets.

    ONNX has no weighted gather, and runtimes are fast at a product with the whole matrix.
    """
    outer, length, inner, _, channels = taps.shape
    arange = partial(torch.arange, device=taps.device)
    position = arange(size)[:, None] + arange(3) - 1
    source = ((position + 0.5) * (length / size) - 0.5).clamp(0, length - 1)
    inside = ((position >= 0) & (position < size))[..., None]
    matrix = (1 - (source[:, None] - arange(length)[:, None]).abs()).relu() * inside.mT
    stacked = taps.transpose(2, 3).reshape(outer, 3 * length, inner * channels)
    return (matrix.flatten(1) @ stacked).view(outer, size, inner, channels)


def _exported_resize_taps(x: Tensor, size: Any) -> Tensor:
    batch, _, height, width = x.shape
    rows = _enlarge(x.permute(0, 2, 3, 1).reshape(batch * height, width, 1, 3, -1), size[1])
    return _enlarge(rows.view(batch, height, size[1], 3, -1), size[0]).permute(0, 3, 1, 2)


def _split_weight(group: Group, skip_channels: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The folded 3x3 of the skip map, the nine taps of the context as one 1x1, and the bias."""
    weight, bias = folded_parameters(group)
    of_skip = weight[:, :skip_channels].contiguous(memory_format=torch.channels_last)
    return of_skip, as_taps(weight[:, skip_channels:]), bias


def _by_taps(module: Any, skip: Tensor, context: Tensor, group: Group, sources: Any) -> Tensor:
    prepared = prepared_of(module)
    split = partial(_split_weight, group, module.skip_channels)
    of_skip, taps, bias = derived(prepared, "taps", split, *sources)
    tapped = dense_conv.run(context, taps, prepared=prepared)
    total = (_exported_resize_taps if exports_forms() else resize_taps)(tapped, skip.shape[2:])
    ending = Epilogue(bias=bias, activation=RELU), total
    return dense_conv.run(skip, of_skip, ConvGeometry(1, 1, 1, 1), *ending, prepared)


_FORM = Form(
    "decoder",
    lambda module, skip, context, *_: module.forward(skip, context),
    taps=Candidate(_by_taps, "gemm", lambda p: p.float32 and not p.training),
)


def decoder(module: Any, skip: Tensor, context: Tensor) -> Tensor | None:
    group, *others = match([module.conv, module.norm, RELU])
    conv = group.conv
    if others or conv is None or group.activation != RELU or not group.has_fixed_norm():
        return None
    widths = module.skip_channels, conv.weight.shape[1] - module.skip_channels
    if not is_same_3x3(conv) or (skip.shape[1], context.shape[1]) != widths:
        return None
    sources = conv.weight, conv.bias, *group.epilogue(conv.out_channels).tensors()
    if exports_forms():
        return _by_taps(module, skip, context, group, sources)
    chosen = _FORM.pick(
        skip,
        dispatch.needs_grad(skip, context, *sources),
        dtype=dispatch.compute_dtype(context),
        operand=context.shape,
        traits=("frozen",) if PREPARED in module.__dict__ else (),
    )
    return chosen(module, skip, context, group, sources)
