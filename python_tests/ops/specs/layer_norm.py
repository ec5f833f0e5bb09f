import torch

from mbaops.ops.layer_norm import layer_norm
from mbaops.reference.layer_norm import layer_norm as reference
from python_tests.ops.contract import Spec, randn


def joined(function):
    return lambda **arguments: torch.cat(function(**arguments), 2)


def arguments(rows, groups, channels, shift=True, mean=0):
    width = groups * channels
    return {
        "x": randn(2, rows, width) + mean,
        "weight": 1 + randn(width) / 4,
        "bias": randn(width),
        "shift": randn(width) if shift else None,
        "eps": 1e-5,
        "groups": groups,
    }


def draw(rng):
    channels = rng.choice([3, 8, 31, 32, 33, 136])
    return arguments(rng.randint(1, 20), rng.randint(1, 3), channels, rng.random() < 0.5)


SPECS = [
    Spec(
        "layer_norm",
        "layer_norm",
        joined(layer_norm),
        joined(reference),
        examples=[
            lambda: arguments(3, 2, 5),
            lambda: arguments(5, 1, 509, shift=False, mean=30),
            lambda: arguments(9, 3, 512),
            lambda: arguments(150, 2, 16),
        ],
        draw=draw,
        wide=("weight", "bias", "shift"),
    )
]
