"""A pyramid whose aggregator reads each branch by itself, so that they are never concatenated.

The aggregator's first 1x1 convolution becomes a sum of matrix products. A pooling branch is of rank
one, `vector[n, c] * mask[n, y, x]`, so its product acts on the vector alone.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mbaops.fusion.eligibility import is_same_3x3, is_unmodified, is_unmodified_pointwise
from mbaops.nn.aggregators import ConvAggregator
from mbaops.nn.cap import CAPConcat
from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.global_pooling import CARAFEPooling, GlobalPooling
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB
from mbaops.ops import dispatch, linear
from mbaops.ops.carafe import carafe_from_logits
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.selection.choice import Candidate, Form

# With a 5x5 window, a constant map has five kinds of row: two at each border, and the interior.
_WINDOW = 5


def has_plain_entry(module: Any) -> bool:
    """Whether the CAPs and the aggregator's first convolution may go uncalled."""
    return (
        (module.caps is None or is_unmodified(module.caps, CAPConcat))
        and is_unmodified(module.aggregator, ConvAggregator, MRB, OMRB)
        and is_unmodified_pointwise(module.aggregator.entry)
    )


def branch_weights(module: Any) -> Tensor:
    """The aggregator's first weight with the CAP scales folded in: (out, branch, channel)."""
    weights = module.aggregator.entry.weight.flatten(1).unflatten(1, (len(module.branches), -1))
    return weights if module.caps is None else weights * module.caps.scales()[:, None]


def factors(branch: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The vector (N, C) and the mask (N, H, W) whose product is a pooling branch's output."""
    (n, _, height, width), upsample = x.shape, getattr(branch, "upsample", None)
    if is_unmodified(branch, GlobalPooling):
        vector = branch.vector(x).flatten(1)
        return vector, vector.new_ones(n, height, width)
    if not (is_unmodified(branch, CARAFEPooling) and _is_as_built(upsample)):
        return None
    vector = branch.vector(x)
    small = min((height + 1) // 2, _WINDOW), min((width + 1) // 2, _WINDOW)
    compressed = branch.upsample.channel_compressor(vector)
    logits = branch.upsample.content_encoder(compressed.expand(-1, -1, *small))
    mask = carafe_from_logits(logits.new_ones(n, 1, *small), logits, _WINDOW)[:, 0]
    return vector.flatten(1), _stretch(_stretch(mask, 1, height), 2, width)


def _is_as_built(upsample: Any) -> bool:
    return (
        is_unmodified(upsample, CARAFEPack)
        and (upsample.scale_factor, upsample.up_kernel, upsample.up_group) == (2, _WINDOW, 1)
        and is_unmodified_pointwise(upsample.channel_compressor)
        and is_unmodified(upsample.content_encoder, nn.Conv2d)
        and is_same_3x3(upsample.content_encoder)
    )


def _stretch(mask: Tensor, dim: int, size: int) -> Tensor:
    """Repeats the interior pair of rows of an upsampled 5-row mask until there are `size`."""
    interior = (size + 1) // 2 - (_WINDOW - 1)
    if interior > 1:
        before, pair, after = mask.split([4, 2, 4], dim)
        mask = torch.cat([before, *[pair] * interior, after], dim)
    return mask.narrow(dim, 0, size)


def _as_sum(module: Any, x: Tensor) -> Tensor:
    nhwc, masks, vectors, others = to_nhwc(x), [], [], []
    for branch, weight in zip(module.branches, branch_weights(module).unbind(1), strict=True):
        if (found := factors(branch, nhwc)) is None:
            others.append((branch, weight))
        else:
            vector, mask = found
            masks.append(mask.flatten(1))
            vectors.append(linear.run(vector, weight))
    total: Any = None
    if masks:
        total = (torch.stack(masks, 2) @ torch.stack(vectors, 1)).unflatten(1, x.shape[2:])
    bias = module.aggregator.entry.bias
    for branch, weight in others:
        total, bias = linear.run(branch(nhwc).permute(0, 2, 3, 1), weight, bias, total), None
    return in_layout_of(x, module.aggregator.refine(total.permute(0, 3, 1, 2)))


_FORM = Form("aspp", sum=Candidate(_as_sum))


def pyramid(module: Any, x: Tensor) -> Tensor | None:
    if not has_plain_entry(module):
        return None
    weight = module.aggregator.entry.weight
    training, dtype = dispatch.needs_grad(x, weight), dispatch.compute_dtype(x)
    return _FORM.pick(x, training, dtype=dtype, operand=weight.shape)(module, x)
