import torch

from mbaops.ops.pyramid_max_pool import pyramid_max_pool
from mbaops.reference.pyramid_max_pool import pyramid_max_pool as reference
from python_tests.ops.contract import Spec, randn


def joined(function):
    return lambda x, bins: torch.cat([grid.flatten(2) for grid in function(x, bins)], 2)


def draw(rng):
    x = randn(rng.randint(1, 2), rng.randint(1, 5), rng.randint(1, 20), rng.randint(1, 140))
    return {"x": x, "bins": rng.sample(range(1, 8), rng.randint(1, 3))}


SPECS = [
    Spec(
        "pyramid_max_pool",
        "pyramid_max_pool",
        joined(pyramid_max_pool),
        joined(reference),
        examples=[
            lambda: {"x": randn(2, 3, 5, 7), "bins": (1, 2, 3)},
            lambda: {"x": randn(1, 2, 1, 2), "bins": (1, 6)},
            lambda: {"x": randn(1, 3, 13, 40).round(), "bins": (1, 2, 3, 6)},  # ties
            lambda: {"x": randn(2, 4, 23, 131) - 9, "bins": (1, 2, 3, 6)},
        ],
        draw=draw,
    )
]
