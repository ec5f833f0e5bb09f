"""The loss and the prediction of a DeepLab at output stride 4."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops import ops, reference
from mbaops.benchmarks.case import Case, Function, Workload
from mbaops.ops.upsample import upsample_class_sums

_LOGITS, _SIZE = (4, 21, 129, 129), (513, 513)
# For each class of each pixel: a blend, a maximum, an exponential and a sum.
_OPERATIONS = _LOGITS[0] * _LOGITS[1] * _SIZE[0] * _SIZE[1]


def _stock_loss(
    logits: Tensor, target: Tensor, align_corners: bool = False, **options: Any
) -> Tensor:
    resized = F.interpolate(logits, target.shape[1:], mode="bilinear", align_corners=align_corners)
    return F.cross_entropy(resized, target, ignore_index=255, **options)


def _labelled(ours: Function, stock: Function, **options: Any) -> Workload:
    target = torch.randint(_LOGITS[1], (_LOGITS[0], *_SIZE))
    target[torch.rand(target.shape) < 0.05] = 255
    inputs = [torch.randn(_LOGITS, requires_grad=True), target]
    return Workload(
        partial(ours, **options), partial(stock, **options), inputs, flops=12 * _OPERATIONS
    )


_loss = partial(_labelled, ops.upsample_cross_entropy, _stock_loss)
_class_sums = partial(_labelled, upsample_class_sums, reference.upsample.upsample_class_sums)


def _argmax() -> Workload:
    return Workload(
        partial(ops.upsample_argmax, size=_SIZE),
        partial(reference.upsample_argmax, size=_SIZE),
        [torch.randn(_LOGITS)],
        flops=8 * _OPERATIONS,
    )


CASES = [
    Case("loss/4x21x129x129-to-513", _loss, {"train": 10}, demo=True),
    Case("loss/per-pixel", partial(_loss, reduction="none"), {"train": 6}),
    Case("loss/smoothed-sum", partial(_loss, reduction="sum", label_smoothing=0.1), {"train": 6}),
    Case("loss/aligned", partial(_loss, align_corners=True), {"train": 6}),
    Case("loss/dice-sums", _class_sums, {"train": 6}),
    Case("argmax/4x21x129x129-to-513", _argmax, {"forward": 1}),
]
