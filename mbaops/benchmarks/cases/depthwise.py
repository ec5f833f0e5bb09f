"""Depthwise convolutions of segmentation heads and of mobile backbones."""

from functools import partial
from typing import Any

import torch

from mbaops import ops, reference
from mbaops.benchmarks.case import Case, Workload


def _build(shape: tuple[int, ...], kernel: int, stride: int, rate: int) -> Workload:
    x = torch.randn(shape, requires_grad=True)
    weight = torch.randn(shape[1], 1, kernel, kernel, requires_grad=True)
    options: dict[str, Any] = {"stride": stride, "padding": rate * (kernel // 2), "dilation": rate}
    return Workload(
        partial(ops.depthwise_conv2d, **options),
        partial(reference.depthwise_conv2d, **options),
        [x, weight],
    )


def _case(
    shape: tuple[int, ...],
    kernel: int = 3,
    stride: int = 1,
    rate: int = 1,
    forward: float = 1,
    train: float = 1,
) -> Case:
    name = f"depthwise/{'x'.join(map(str, shape))}-k{kernel}-s{stride}-r{rate}"
    build = partial(_build, shape, kernel, stride, rate)
    return Case(name, build, {"forward": forward, "train": train}, demo=train > 1)


CASES = [
    _case((2, 2048, 33, 33), rate=12, forward=6, train=12),
    _case((1, 32, 128, 256), rate=16, forward=6, train=12),
    _case((2, 256, 64, 128), rate=4, forward=1.3, train=10),
    _case((2, 256, 64, 128), forward=1.4, train=2),
    _case((8, 96, 112, 112), stride=2),
    _case((8, 672, 14, 14), kernel=5),
    _case((4, 96, 56, 56), kernel=7),
    _case((1, 16, 16, 16)),
]
