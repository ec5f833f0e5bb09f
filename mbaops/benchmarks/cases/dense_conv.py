"""Dense convolutions of DeepLabV3+: atrous branches, the decoder and the trunk."""

from functools import partial

import torch

from mbaops.benchmarks.case import Case, Workload
from mbaops.nn.dense_conv import DenseConv2d


def _build(shape: tuple[int, ...], outs: int, rate: int) -> Workload:
    conv = DenseConv2d(shape[1], outs, 3, padding=rate, dilation=rate, bias=False)
    return Workload(conv, conv, [torch.randn(shape, requires_grad=True)])


CASES = [
    Case(
        f"dense_conv/{'x'.join(map(str, shape))}-to{outs}-rate{rate}",
        partial(_build, shape, outs, rate),
        {"forward": 1.0, "train": 1.0},
    )
    for shape, outs, rate in [
        ((1, 2048, 33, 33), 256, 4),
        ((1, 304, 129, 129), 256, 1),
        ((2, 64, 65, 65), 64, 1),
    ]
]
