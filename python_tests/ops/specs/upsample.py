from functools import partial

import torch

import mbaops
from python_tests.ops.contract import Spec, randn

# (logits' shape, labels' size)
GEOMETRIES = [
    ((2, 3, 3, 4), (7, 9)),
    ((1, 21, 9, 17), (33, 65)),
    ((2, 11, 13, 37), (13, 37)),
    ((1, 5, 20, 31), (7, 11)),
    ((2, 4, 1, 1), (5, 18)),
    ((1, 150, 3, 3), (16, 17)),
    ((1, 2, 40, 5), (80, 40)),
    ((2, 7, 10, 12), (40, 48)),
]


def loss_arguments(shape, size, weighted=True, ignore_index=255):
    target = torch.randint(shape[1], (shape[0], *size))
    target[torch.rand(target.shape) < 0.3] = ignore_index
    return {
        "logits": 3 * randn(*shape),
        "target": target,
        "weight": randn(shape[1]).abs() + 0.1 if weighted else None,
        "ignore_index": ignore_index,
    }


def argmax_arguments(shape, size):
    return {"logits": randn(*shape), "size": size}


def draw_geometry(rng):
    shape = (rng.randint(1, 2), rng.choice([2, 3, 11, 19]), rng.randint(1, 12), rng.randint(1, 20))
    return shape, (rng.randint(2, 40), rng.randint(2, 50))


SPECS = [
    Spec(
        "upsample_cross_entropy",
        "upsample_cross_entropy",
        mbaops.ops.upsample_cross_entropy,
        mbaops.reference.upsample_cross_entropy,
        examples=[partial(loss_arguments, *geometry) for geometry in GEOMETRIES],
        draw=lambda rng: loss_arguments(
            *draw_geometry(rng), rng.random() < 0.5, rng.choice([255, -100, 0])
        ),
        constants=("weight",),
        wide=("weight",),
        batched=("logits", "target"),
        errors=[
            (lambda a: {"target": a["target"][:1]}, r"target must have shape \(2, H, W\)"),
            (lambda a: {"target": a["target"].float()}, "target must have dtype"),
            (lambda a: {"target": a["target"].clamp(max=7)}, "from 0 to 2 .* 255, got 7"),
            (lambda a: {"target": a["target"] * 0 + 2**32}, "got 4294967296"),
            (lambda a: {"weight": a["weight"][1:]}, r"weight must have shape \(3\)"),
            (lambda a: {"ignore_index": None}, "ignore_index must be an integer"),
        ],
    ),
    Spec(
        "upsample_argmax",
        "upsample_argmax",
        mbaops.ops.upsample_argmax,
        mbaops.reference.upsample_argmax,
        examples=[partial(argmax_arguments, *geometry) for geometry in GEOMETRIES],
        draw=lambda rng: argmax_arguments(*draw_geometry(rng)),
        errors=[(lambda a: {"size": (0, 4)}, "size must be from 1")],
    ),
]
