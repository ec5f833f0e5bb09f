"""Draws workloads for the sweep: shapes of real networks, and random ones, from tiny to large."""

import copy
import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

import mbaops
from mbaops import nn, ops, reference
from mbaops.benchmarks.case import Workload

#: Takes the random source and a budget of multiply-adds; gives a description and the workload.
Draw = Callable[[Random, float], tuple[str, Workload]]

# (channels, side, kernel, stride, rate): MobileNets, EfficientNet, ConvNeXt, Xception, ESPNet
_REAL_DEPTHWISE = [
    (32, 112, 3, 1, 1),
    (96, 112, 3, 2, 1),
    (144, 56, 3, 1, 1),
    (72, 56, 5, 2, 1),
    (384, 14, 3, 1, 1),
    (576, 14, 3, 2, 1),
    (672, 14, 5, 1, 1),
    (960, 7, 3, 1, 1),
    (1152, 7, 5, 1, 1),
    (960, 32, 5, 1, 2),
    (192, 28, 7, 1, 1),
    (768, 7, 7, 1, 1),
    (728, 33, 3, 1, 2),
    (320, 33, 3, 1, 24),
    (25, 64, 3, 1, 8),
    (12, 128, 3, 1, 16),
]
_PATCHED = [
    "mobilenetv2_100",
    "mobilenetv3_small_100",
    "efficientnet_b0",
    "convnext_atto",
    "resnet18",
]


def _shape(rng: Random, channels: int, cost: float, budget: float, side: int = 0) -> list[int]:
    """A map whose pixels, at `cost` multiply-adds each, stay within the budget."""
    pixels = max(budget / cost, 4)
    batch = rng.choice(
        [b for b in (1, 1, 2, 3, 4, 8, 16, 32) if b == 1 or b * max(side, 2) ** 2 <= pixels]
    )
    if side:
        return [batch, channels, side, side]
    side = round(math.exp(rng.uniform(math.log(2), math.log(min(pixels / batch, 512**2)) / 2)))
    return [batch, channels, side, max(2, round(side * rng.uniform(0.7, 1.4)))]


def _leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _op(name: str, inputs: list[Tensor], **options: Any) -> tuple[str, Workload]:
    ours, stock = (partial(getattr(home, name), **options) for home in (ops, reference))
    return f"{[list(t.shape) for t in inputs[:2]]} {options}", Workload(ours, stock, inputs)


def _depthwise(rng: Random, budget: float) -> tuple[str, Workload]:
    channels, side, k, stride, rate = rng.choice(_REAL_DEPTHWISE)
    if rng.random() < 0.5:
        channels, side = rng.choice([1, 3, 8, 12, 17, 25, 48, 100, 256, 1000]), 0
        k, stride = rng.choice([1, 2, 3, 3, 3, 4, 5, 7, 9, 13]), rng.choice([1, 1, 1, 2, 3])
        rate = rng.choice([1, 1, 2, 3, 6, 18])
    x = _leaf(*_shape(rng, channels, 30 * channels * k * k, budget, side))
    inputs = [x, _leaf(channels, 1, k, k), _leaf(channels)]
    return _op("depthwise_conv2d", inputs, stride=stride, padding=k // 2 * rate, dilation=rate)


def _carafe(rng: Random, budget: float) -> tuple[str, Workload]:
    k, s, groups = rng.choice([3, 5, 5, 7]), rng.choice([1, 2, 2, 4]), rng.choice([1, 1, 4])
    channels = groups * rng.choice([1, 3, 16, 25, 64])
    n, _, h, w = shape = _shape(rng, channels, 100 * channels * (k * s) ** 2, budget)
    name, masks = rng.choice(
        [
            ("carafe", (groups * k * k, h * s, w * s)),
            ("carafe_from_logits", (groups * (k * s) ** 2, h, w)),
        ]
    )
    return _op(
        name, [_leaf(*shape), _leaf(n, *masks)], kernel_size=k, groups=groups, scale_factor=s
    )


def _cap_concat(rng: Random, budget: float) -> tuple[str, Workload]:
    widths = [rng.choice([3, 12, 25, 64, 256]) for _ in range(rng.randint(2, 10))]
    n, _, h, w = _shape(rng, 0, 300 * sum(widths), budget)
    return f"{[n, widths, h, w]}", Workload(
        lambda weights, *branches: ops.cap_concat(branches, weights),
        lambda weights, *branches: reference.cap_concat(branches, weights),
        [_leaf(len(widths)), *(_leaf(n, c, h, w) for c in widths)],
    )


def _logits(rng: Random, budget: float) -> tuple[Tensor, tuple[int, int]]:
    classes, factor = rng.choice([2, 11, 19, 21, 150]), rng.choice([1, 2, 4, 8, 16])
    shape = _shape(rng, classes, 300 * classes * factor**2, budget)
    return _leaf(*shape), (shape[2] * factor, shape[3] * factor)


def _loss(rng: Random, budget: float) -> tuple[str, Workload]:
    def stock(logits: Tensor, target: Tensor) -> Tensor:
        if logits.shape[2:] != size:
            logits = F.interpolate(logits, size, mode="bilinear")
        return F.cross_entropy(logits, target, ignore_index=255)

    logits, size = _logits(rng, budget)
    target = torch.randint(logits.shape[1], (len(logits), *size))
    return f"{list(logits.shape)} to {size}", Workload(
        ops.upsample_cross_entropy, stock, [logits, target]
    )


def _argmax(rng: Random, budget: float) -> tuple[str, Workload]:
    logits, size = _logits(rng, budget)
    return _op("upsample_argmax", [logits.detach()], size=size)


def _module(
    build: Callable[[int], torch.nn.Module], widths: list[int], slowness: float = 1
) -> Draw:
    def draw(rng: Random, budget: float) -> tuple[str, Workload]:
        module = build(channels := rng.choice(widths))
        shape = _shape(
            rng, channels, slowness * sum(p.numel() for p in module.parameters()), budget
        )
        return str(shape), Workload(module, module, [_leaf(*shape)])

    return draw


def _images(rng: Random, cost: float, budget: float) -> Tensor:
    n, _, h, w = _shape(rng, 3, 256 * cost, budget)
    return torch.randn(n, 3, 16 * h + rng.randint(0, 15), 16 * w + rng.randint(0, 15))


def _model(name: str, cost: float, **options: Any) -> Draw:
    def draw(rng: Random, budget: float) -> tuple[str, Workload]:
        model = mbaops.create_model(name, classes := rng.choice([2, 11, 21]), **options)
        x = _images(rng, cost, budget)
        return f"{list(x.shape)} {classes} classes", Workload(model, model, [x])

    return draw


def _patched(rng: Random, budget: float) -> tuple[str, Workload]:
    stock = timm.create_model(name := rng.choice(_PATCHED))
    ours = copy.deepcopy(stock)
    mbaops.patch(ours)
    x = F.pad(_images(rng, 1e4, budget), (0, 1, 0, 1))  # so that BatchNorm sees more than a pixel
    return f"{name} {list(x.shape)}", Workload(ours, stock, [x])


#: Each family's draw, and its share of the cases.
FAMILIES: dict[str, tuple[Draw, int]] = {
    "depthwise": (_depthwise, 12),
    "carafe": (_carafe, 3),
    "cap_concat": (_cap_concat, 2),
    "loss": (_loss, 2),
    "argmax": (_argmax, 1),
    "CARAFEPack": (_module(lambda c: nn.CARAFEPack(c, 2), [16, 64, 256], 10), 1),
    "MRB": (_module(nn.MRB, [8, 25, 64, 256], 2), 3),
    "OMRB": (_module(nn.OMRB, [25, 64, 256], 2), 2),
    "ESP": (_module(nn.ESP, [21, 64, 128], 4), 2),
    "ESP separable": (_module(partial(nn.ESP, separable=True), [21, 64, 128], 20), 2),
    "DBASPP": (_module(nn.DBASPP, [60, 256], 4), 1),
    "MPFA": (_module(partial(nn.MPFA, width=256), [160, 512]), 1),
    "ASPP": (_module(nn.ASPP, [96, 320]), 1),
    "MBAASPP": (_module(nn.MBAASPP, [96, 320]), 1),
    "espnet": (_model("espnet", 2e4), 1),
    "espnet_dbaspp": (_model("espnet_dbaspp", 2e4), 1),
    "deeplabv3plus": (_model("deeplabv3plus", 5e4, backbone="resnet18"), 1),
    "deeplabv3plus_mba": (_model("deeplabv3plus_mba", 5e4, backbone="resnet18"), 1),
    "mpfanet": (_model("mpfanet", 5e4, backbone="resnet18"), 1),
    "patch": (_patched, 2),
}
