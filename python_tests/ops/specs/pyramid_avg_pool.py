import torch

from mbaops.ops.pyramid_avg_pool import pyramid_avg_pool
from mbaops.reference.pyramid_avg_pool import pyramid_avg_pool as reference
from python_tests.ops.contract import Spec, randn


def joined(function):
    return lambda x, windows: torch.cat([grid.flatten(2) for grid in function(x, windows)], 2)


def draw(rng):
    x = randn(rng.randint(1, 2), rng.choice([1, 7, 33]), rng.randint(1, 20), rng.randint(1, 20))
    return {"x": x, "windows": rng.sample(range(1, 12), rng.randint(1, 3))}


SPECS = [
    Spec(
        "pyramid_avg_pool",
        "pyramid_avg_pool",
        joined(pyramid_avg_pool),
        joined(reference),
        examples=[
            lambda: {"x": randn(2, 3, 5, 7), "windows": (2, 3)},
            lambda: {"x": randn(1, 40, 1, 2), "windows": (1, 6)},
            lambda: {"x": randn(2, 261, 16, 11), "windows": (7, 9, 11, 15)},
        ],
        draw=draw,
    )
]
