"""Faster forms of pooling a whole map to one value for each channel."""

import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.fusion.eligibility import is_unmodified
from mbaops.ops.dispatch import needs_grad
from mbaops.ops.layout import in_layout_of, is_nhwc
from mbaops.reference.pooled_levels import as_tokens
from mbaops.selection.choice import Candidate, Choice

_MAXIMUM = Choice(
    "global_max_pool",
    lambda x: x.amax((2, 3), keepdim=True),
    adaptive=Candidate(lambda x: F.adaptive_max_pool2d(x, 1)),
)


def maximum(x: Tensor) -> Tensor:
    return _MAXIMUM.pick(x, needs_grad(x))(x)


def is_weighted_sum(conv: nn.Conv2d) -> bool:
    """Whether the convolution that spans a whole map may go uncalled."""
    return is_unmodified(conv, nn.Conv2d) and conv.bias is None


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """A depthwise convolution as large as the map is a weighted sum, which runs far faster."""
    if not is_weighted_sum(conv):
        return conv(x)
    weight = in_layout_of(x, conv.weight.transpose(0, 1))
    if not is_nhwc(x):
        return (x * weight).sum((2, 3), keepdim=True)
    # As tokens the operands are contiguous, which makes the backward pass's sum over N far faster.
    return (as_tokens(x) * as_tokens(weight)).sum(1)[..., None, None]
