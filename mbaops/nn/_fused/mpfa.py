"""MPFA with the 1x1 convolutions of its wide input joined into one, which reads it only once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops import fusion
from mbaops.fusion.eligibility import is_unmodified, is_unmodified_pointwise, prepared_of, takes
from mbaops.nn import mpfa as modules
from mbaops.nn.conv_block import ConvBlock
from mbaops.ops import dense_conv, dispatch
from mbaops.ops.layout import to_nhwc
from mbaops.ops.prepared import derived
from mbaops.reference.activation import RELU
from mbaops.reference.epilogue import with_bias
from mbaops.selection.choice import Candidate, Form


def _split(out: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """``out.split(widths, dim=1)``. In inference, one copy makes all but the last dense."""
    if dispatch.needs_grad(out) or len(set(widths[:-1])) != 1:
        return out.split(widths, 1)
    front, last = out.split([sum(widths[:-1]), widths[-1]], 1)
    stacked = front.unflatten(1, (-1, widths[0])).permute(1, 0, 3, 4, 2).contiguous()
    return [*stacked.permute(0, 1, 4, 2, 3).unbind(), last]


def _joined(module: Any, x: Tensor, convs: list[Any]) -> Tensor:
    weights, biases = [conv.weight for conv in convs], [conv.bias for conv in convs]
    prepared = prepared_of(module)
    weight, bias = derived(
        prepared,
        "joined",
        lambda: (torch.cat(weights), None if biases[0] is None else torch.cat(biases)),
        *weights,
        *biases,
    )
    out = dense_conv.run(x, weight, epilogue=with_bias(bias), prepared=prepared)
    *shares, projected = _split(out, [conv.out_channels for conv in convs])
    residuals = [
        block.refine(to_nhwc(fusion.run([block.reduce_norm], share)))
        for block, share in zip(module.residuals, shares, strict=True)
    ]
    return module.aggregate(x, residuals, fusion.run([module.projection.norm, RELU], projected))


_FORM = Form("mpfa", joined=Candidate(_joined))


def mpfa(module: Any, x: Tensor) -> Tensor | None:
    blocks = list(module.residuals)
    if not is_unmodified(module.projection, ConvBlock) or not all(
        [is_unmodified(block, modules.InvertedResidual) for block in blocks]
    ):
        return None
    convs, dtype = (
        [*(block.reduce for block in blocks), module.projection.conv],
        dispatch.compute_dtype(x),
    )
    if not all([is_unmodified_pointwise(conv) and takes(conv.weight, x) for conv in convs]):
        return None
    if len({conv.bias is None for conv in convs}) > 1:
        return None
    training = dispatch.needs_grad(x, convs[0].weight)
    return _FORM.pick(x, training, dtype=dtype, out_channels=module.out_channels)(module, x, convs)
