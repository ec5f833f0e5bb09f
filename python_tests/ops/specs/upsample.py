from dataclasses import replace
from functools import partial
from itertools import cycle

import torch

import mbaops
from mbaops.ops.upsample import upsample_class_sums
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


def loss_arguments(shape, size, weighted=True, ignore_index=255, **options):
    target = torch.randint(shape[1], (shape[0], *size))
    target[torch.rand(target.shape) < 0.3] = ignore_index
    return {
        "logits": 3 * randn(*shape),
        "target": target,
        "weight": randn(shape[1]).abs() + 0.1 if weighted else None,
        "ignore_index": ignore_index,
        **options,
    }


def sums_arguments(shape, size, **options):
    arguments = loss_arguments(shape, size, **options)
    del arguments["weight"]
    return arguments


def argmax_arguments(shape, size, **options):
    return {"logits": randn(*shape), "size": size, **options}


def draw_geometry(rng):
    shape = (rng.randint(1, 2), rng.choice([2, 3, 11, 19]), rng.randint(1, 12), rng.randint(1, 20))
    return shape, (rng.randint(2, 40), rng.randint(2, 50))


def draw_loss(rng, reductions):
    return loss_arguments(
        *draw_geometry(rng),
        rng.random() < 0.5,
        rng.choice([255, -100, 0]),
        reduction=rng.choice(reductions),
        label_smoothing=rng.choice([0, 0, 0.1, 1]),
        align_corners=rng.random() < 0.5,
    )


def examples(arguments, *options):
    """Each geometry with the next of the options, in turn."""
    turns = zip(GEOMETRIES, cycle(options))
    return [partial(arguments, *geometry, **chosen) for geometry, chosen in turns]


ALIGNED, SMOOTHED = {"align_corners": True}, {"label_smoothing": 0.2}
STRAY_LABELS = [
    (lambda a: {"target": a["target"].clamp(max=7)}, "from 0 to 2 .* 255, got 7"),
    (lambda a: {"target": a["target"] * 0 + 2**32}, "got 4294967296"),
]
NOT_A_BOOL = lambda a: {"align_corners": "no"}, "align_corners must be True or False"

LOSS = Spec(
    "upsample_cross_entropy",
    "upsample_cross_entropy",
    mbaops.ops.upsample_cross_entropy,
    mbaops.reference.upsample_cross_entropy,
    examples=[
        *examples(loss_arguments, {}),
        *examples(loss_arguments, SMOOTHED, ALIGNED, SMOOTHED | {"reduction": "sum"})[:3],
        partial(loss_arguments, *GEOMETRIES[-1], reduction="sum"),
    ],
    draw=partial(draw_loss, reductions=["mean", "sum"]),
    constants=("weight",),
    wide=("weight",),
    batched=("logits", "target"),
    errors=[
        (lambda a: {"target": a["target"][:1]}, r"target must have shape \(2, H, W\)"),
        (lambda a: {"target": a["target"].float()}, "target must have dtype"),
        *STRAY_LABELS,
        (lambda a: {"weight": a["weight"][1:]}, r"weight must have shape \(3\)"),
        (lambda a: {"ignore_index": None}, "ignore_index must be an integer"),
        (lambda a: {"reduction": "max"}, "reduction must be 'mean', 'sum' or 'none', got 'max'"),
        (lambda a: {"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        (lambda a: {"label_smoothing": None}, "label_smoothing must be a float"),
        NOT_A_BOOL,
    ],
)
PIXEL_LOSSES = replace(
    LOSS,
    name="upsample_pixel_losses",
    examples=examples(partial(loss_arguments, reduction="none"), SMOOTHED | ALIGNED, {}, SMOOTHED),
    draw=partial(draw_loss, reductions=["none"]),
)
CLASS_SUMS = Spec(
    "upsample_class_sums",
    "upsample_class_sums",
    upsample_class_sums,
    mbaops.reference.upsample.upsample_class_sums,
    examples=examples(sums_arguments, ALIGNED, {}),
    draw=lambda rng: sums_arguments(
        *draw_geometry(rng), ignore_index=rng.choice([255, 0]), align_corners=rng.random() < 0.5
    ),
    batched=("logits", "target"),
    errors=[*STRAY_LABELS, NOT_A_BOOL],
)
ARGMAX = Spec(
    "upsample_argmax",
    "upsample_argmax",
    mbaops.ops.upsample_argmax,
    mbaops.reference.upsample_argmax,
    examples=[*examples(argmax_arguments, ALIGNED)[:4], *examples(argmax_arguments, {})],
    draw=lambda rng: argmax_arguments(*draw_geometry(rng), align_corners=rng.random() < 0.5),
    errors=[(lambda a: {"size": (0, 4)}, "size must be from 1"), NOT_A_BOOL],
)
SPECS = [LOSS, PIXEL_LOSSES, CLASS_SUMS, ARGMAX]
