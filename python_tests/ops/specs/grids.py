import torch

from mbaops.ops.grid_layers import grid_layers
from mbaops.ops.join_grids import join_grids
from mbaops.reference import grids as reference
from python_tests.ops.contract import Spec, randn


def joined(function):
    return lambda **given: torch.cat([grid.flatten(2) for grid in function(**given)], 2)


def layers(batch, ins, outs, bins, prelu=True):
    parameters = [randn(outs, ins, 1, 1) / ins**0.5 for _ in bins]
    for mean, spread in [(0, 1), (0.8, 0.05)] * prelu:
        parameters += [mean + spread * randn(outs) for _ in bins]
    return {"grids": [randn(batch, ins, b, b) for b in bins], "parameters": parameters}


def draw_layers(rng):
    widths = rng.randint(1, 20), rng.randint(1, 9)
    bins = rng.sample(range(1, 5), rng.randint(1, 3))
    return layers(rng.randint(1, 2), *widths, bins, rng.random() < 0.5)


def parts(shape, bins, more=(), summed=False):
    n, c, h, w = shape
    return {
        "maps": [randn(n, count, h, w) for count in (c, *more)],
        "grids": [randn(n, c if summed else 1 + b, b, b) for b in bins],
        "summed": summed,
    }


def draw_parts(rng):
    shape = rng.randint(1, 2), rng.randint(1, 9), rng.randint(1, 12), rng.randint(1, 40)
    return parts(shape, rng.sample(range(1, 6), rng.randint(1, 3)), summed=rng.random() < 0.5)


SPECS = [
    Spec(
        "grid_layers",
        "grid_layers",
        joined(grid_layers),
        joined(reference.grid_layers),
        examples=[
            lambda: layers(2, 3, 4, (1, 2)),
            lambda: layers(1, 5, 3, (3,), prelu=False),
            lambda: layers(2, 19, 10, (1, 2, 3, 6)),
        ],
        draw=draw_layers,
        batched=("grids",),
    ),
    Spec(
        "join_grids",
        "join_grids",
        join_grids,
        reference.join_grids,
        examples=[
            lambda: parts((2, 2, 3, 5), (1, 2), more=(1,)),
            lambda: parts((1, 2, 2, 1), (1, 6), summed=True),  # fewer pixels than cells
            lambda: parts((1, 10, 3, 131), (2, 3), summed=True),
            lambda: parts((2, 9, 12, 24), (1, 2, 3, 6), more=(3,)),
        ],
        draw=draw_parts,
        batched=("maps", "grids"),
    ),
]
