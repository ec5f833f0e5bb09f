"""The decoder in inference, with each of its nine taps applied before the context is enlarged.

A tap is a 1x1 convolution and a shift, and a 1x1 convolution commutes with resizing. So the
multiplications fall by the ratio of the two maps' areas, and the enlarged context is never built.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.fusion.eligibility import PREPARED, is_same_3x3, prepared_of
from mbaops.fusion.fold import folded_parameters
from mbaops.fusion.matcher import Group, match
from mbaops.nn._fused.exporting import exports_forms
from mbaops.ops import dense_conv, dispatch
from mbaops.ops.prepared import derived
from mbaops.reference.activation import RELU
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection.choice import Candidate, Form


def _enlarge(taps: Tensor, size: int) -> Tensor:
    """Resizes axis 1 of (outer, length, inner, 3, C), and sums the three taps at their offsets.

    Gives (outer, size, inner, C), each row of which is a weighted sum of six rows of `taps`.
    """
    outer, length, inner, _, channels = taps.shape
    arange = partial(torch.arange, device=taps.device)
    tap = arange(3)
    position = arange(size)[:, None] + tap - 1
    source = ((position + 0.5) * (length / size) - 0.5).clamp(0, length - 1)
    inside = ((position >= 0) & (position < size))[..., None]
    if exports_forms():
        # ONNX has no weighted gather, and runtimes are fast at a product with the whole matrix.
        matrix = (1 - (source[:, None] - arange(length)[:, None]).abs()).relu() * inside.mT
        stacked = taps.transpose(2, 3).reshape(outer, 3 * length, inner * channels)
        return (matrix.flatten(1) @ stacked).view(outer, size, inner, channels)
    before = source.long()
    fraction = (source - before).float()
    weights = torch.stack([1 - fraction, fraction], 2) * inside
    rows = torch.stack([before, (before + 1).clamp(max=length - 1)], 2) * 3 * inner + tap[:, None]
    origins = 3 * (arange(outer)[:, None] * length * inner + arange(inner))
    rows = origins.view(outer, 1, inner, 1) + rows.view(size, 1, 6)
    weights = weights.view(size, 1, 6).expand(rows.shape).reshape(-1, 6)
    table = taps.reshape(-1, channels)
    total = F.embedding_bag(rows.reshape(-1, 6), table, mode="sum", per_sample_weights=weights)
    return total.view(outer, size, inner, channels)


def _split_weight(group: Group, skip_channels: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The folded 3x3 of the skip map, the nine taps of the context as one 1x1, and the bias."""
    weight, bias = folded_parameters(group)
    of_skip = weight[:, :skip_channels].contiguous(memory_format=torch.channels_last)
    taps = weight[:, skip_channels:].permute(3, 2, 0, 1)  # column, row, out, in
    return of_skip, taps.flatten(0, 2)[..., None, None].contiguous(), bias


def _by_taps(module: Any, skip: Tensor, context: Tensor, group: Group, sources: Any) -> Tensor:
    prepared, (batch, _, height, width) = prepared_of(module), context.shape
    split = partial(_split_weight, group, module.skip_channels)
    of_skip, taps, bias = derived(prepared, "taps", split, *sources)
    tapped = dense_conv.run(context, taps, prepared=prepared).permute(0, 2, 3, 1)
    rows = _enlarge(tapped.reshape(batch * height, width, 1, 3, -1), skip.shape[3])
    total = _enlarge(rows.view(batch, height, skip.shape[3], 3, -1), skip.shape[2])
    ending = Epilogue(bias=bias, activation=RELU), total.permute(0, 3, 1, 2)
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
