"""The loss and the prediction of a DeepLab at output stride 4."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops import ops, reference
from mbaops.benchmarks.case import Case, Workload

_LOGITS, _SIZE = (4, 21, 129, 129), (513, 513)
# For each class of each pixel: a blend, a maximum, an exponential and a sum.
_OPERATIONS = _LOGITS[0] * _LOGITS[1] * _SIZE[0] * _SIZE[1]


def _stock_loss(logits: Tensor, target: Tensor) -> Tensor:
    resized = F.interpolate(logits, target.shape[1:], mode="bilinear")
    return F.cross_entropy(resized, target, ignore_index=255)


def _loss() -> Workload:
    target = torch.randint(_LOGITS[1], (_LOGITS[0], *_SIZE))
    target[torch.rand(target.shape) < 0.05] = 255
    inputs = [torch.randn(_LOGITS, requires_grad=True), target]
    return Workload(ops.upsample_cross_entropy, _stock_loss, inputs, flops=12 * _OPERATIONS)


def _argmax() -> Workload:
    return Workload(
        partial(ops.upsample_argmax, size=_SIZE),
        partial(reference.upsample_argmax, size=_SIZE),
        [torch.randn(_LOGITS)],
        flops=8 * _OPERATIONS,
    )


CASES = [
    Case("loss/4x21x129x129-to-513", _loss, {"train": 6}, demo=True),
    Case("argmax/4x21x129x129-to-513", _argmax, {"forward": 1}),
]
