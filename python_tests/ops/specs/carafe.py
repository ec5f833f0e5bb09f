from functools import partial

import mbaops
from python_tests.ops.contract import Spec, randn

# (shape, kernel size, groups, scale)
GEOMETRIES = [
    ((2, 4, 3, 4), 3, 2, 2),
    ((1, 35, 13, 33), 5, 1, 2),
    ((2, 16, 1, 1), 5, 1, 2),
    ((1, 8, 4, 70), 3, 2, 2),
    ((1, 3, 19, 32), 5, 1, 1),
    ((1, 6, 5, 7), 7, 3, 3),
    ((1, 5, 4, 9), 1, 1, 4),
    ((1, 32, 3, 5), 5, 16, 2),
    ((2, 18, 9, 11), 5, 2, 2),
]


def arguments(operand, shape, k, groups, s):
    n, _, h, w = shape
    taps = groups * k * k
    size = (taps, h * s, w * s) if operand == "masks" else (taps * s * s, h, w)
    return {
        "x": randn(*shape),
        operand: randn(n, *size),
        "kernel_size": k,
        "groups": groups,
        "scale_factor": s,
    }


def draw(operand, rng):
    groups = rng.choice([1, 1, 2, 3])
    channels = groups * rng.choice([1, 2, 7, 8, 17])
    shape = (rng.randint(1, 2), channels, rng.randint(1, 12), rng.randint(1, 20))
    return arguments(operand, shape, rng.choice([3, 5, 5, 7]), groups, rng.choice([1, 2, 2, 3]))


def spec(name, operand):
    return Spec(
        name,
        "carafe",
        getattr(mbaops.ops, name),
        getattr(mbaops.reference, name),
        examples=[partial(arguments, operand, *geometry) for geometry in GEOMETRIES],
        draw=partial(draw, operand),
        batched=("x", operand),
        errors=[
            (lambda a: {operand: a[operand][:, 1:]}, f"{name}: {operand} must have shape"),
            (lambda a: {operand: a[operand].half()}, f"{operand} must have dtype"),
            (lambda a: {operand: a[operand].to("meta")}, f"{operand} must be on device"),
            (lambda a: {"kernel_size": 4}, "kernel_size must be odd"),
            (lambda a: {"groups": 3}, "groups must divide the 4 channels"),
            (lambda a: {"groups": 0}, "groups must be from 1"),
            (lambda a: {"scale_factor": 2.0}, "scale_factor must be an integer"),
        ],
    )


SPECS = [spec("carafe", "masks"), spec("carafe_from_logits", "logits")]
