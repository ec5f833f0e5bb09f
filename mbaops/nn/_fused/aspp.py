"""Two faster forms of a pyramid.

`sum` never concatenates the branches. The aggregator's first 1x1 convolution becomes a sum of
matrix products, and that of a pooling branch acts on its vector alone.

`joined` makes the fewest and largest calls, as a GPU needs. Like branches run as one, and the
aggregator convolves their concatenation, so that in float32 cuDNN may use TF32.
"""

from typing import Any

import torch
from torch import Tensor

from mbaops.fusion.eligibility import is_unmodified, is_unmodified_pointwise
from mbaops.nn._fused import pooling_branches, pooling_transformer
from mbaops.nn._fused.exporting import exports_forms
from mbaops.nn.aggregators import ConvAggregator
from mbaops.nn.cap import CAPConcat
from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB
from mbaops.nn.pooling_transformer import PoolingTransformer
from mbaops.ops import dispatch, linear
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.reference.pooled_levels import from_tokens
from mbaops.selection.choice import Candidate, Form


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


def _as_sum(module: Any, x: Tensor) -> Tensor:
    nhwc, size, masks, vectors, others = to_nhwc(x), x.shape[2:], [], [], []
    for branch, weight in zip(module.branches, branch_weights(module).unbind(1), strict=True):
        if not pooling_branches.find([branch], x):
            others.append((branch, weight))
            continue
        vector = branch.vector(nhwc)
        (mask,) = pooling_branches.masks([branch], [vector], size)  # oneDNN is slow on groups
        masks.append(vector.new_ones(x.shape[0], size[0] * size[1]) if mask is None else mask)
        vectors.append(linear.run(vector.flatten(1), weight))
    total: Any = None
    if masks:
        total = (torch.stack(masks, 2) @ torch.stack(vectors, 1)).unflatten(1, size)
    bias = module.aggregator.entry.bias
    for branch, weight in others:
        total, bias = linear.run(branch(nhwc).permute(0, 2, 3, 1), weight, bias, total), None
    return in_layout_of(x, module.aggregator.refine(total.permute(0, 3, 1, 2)))


def _find_transformers(branches: list[Any], x: Tensor) -> list[int]:
    found = [
        i
        for i, branch in enumerate(branches)
        if is_unmodified(branch, PoolingTransformer) and pooling_transformer.is_as_built(branch, x)
    ]
    return [i for i in found if pooling_transformer.are_alike(branches[found[0]], branches[i])]


def _joined(module: Any, x: Tensor) -> Tensor:
    branches, size, outputs = list(module.branches), x.shape[2:], {}
    pooling, transformers = pooling_branches.find(branches, x), _find_transformers(branches, x)
    blocks = [i for i, branch in enumerate(branches) if is_unmodified(branch, ConvBlock)]

    pools, readers = [branches[i] for i in pooling], len(blocks) + min(len(transformers), 1)
    nhwc = to_nhwc(dispatch.autocast(x)[0])
    vectors, inputs = pooling_branches.vectors_in_one_read(pools, nhwc, readers)
    masks = pooling_branches.masks(pools, vectors, size)
    for i, vector, mask in zip(pooling, vectors, masks, strict=True):
        if mask is None:
            outputs[i] = vector.expand(-1, -1, *size)
        else:
            outputs[i] = from_tokens(torch.bmm(mask[:, :, None], vector.flatten(1)[:, None]), size)
    for i, own_input in zip(blocks, inputs[::-1], strict=False):
        outputs[i] = branches[i](own_input)
    if transformers:
        results = pooling_transformer.run_together([branches[i] for i in transformers], inputs[0])
        outputs.update(zip(transformers, results, strict=True))
    ordered = [outputs[i] if i in outputs else branch(x) for i, branch in enumerate(branches)]
    return in_layout_of(x, module.merge([to_nhwc(output) for output in ordered]))


_FORM = Form(
    "aspp",
    sum=Candidate(_as_sum, "", lambda p: "plain_entry" in p.traits),
    joined=Candidate(_joined),
)


def pyramid(module: Any, x: Tensor) -> Tensor | None:
    weight = module.aggregator.entry.weight if has_plain_entry(module) else None
    if weight is not None and exports_forms():
        return _as_sum(module, x)
    chosen = _FORM.pick(
        x,
        dispatch.needs_grad(x, weight),
        dtype=dispatch.compute_dtype(x),
        operand=() if weight is None else weight.shape,
        traits=() if weight is None else ("plain_entry",),
    )
    return chosen(module, x)
