import torch

from mbaops.ops.global_pools import global_pools
from mbaops.reference.global_pools import global_pools as reference
from python_tests.ops.contract import Spec, randn


def joined(function):
    def run(**arguments):
        pooled, *maps = function(**arguments)
        return torch.cat([*pooled, *(x.flatten(1) for x in maps)], 1)

    return run


def arguments(shape, size, mean=True, maximum=True, readers=0):
    return {
        "x": randn(*shape),
        "weight": size and randn(shape[1], 1, *size),
        "mean": mean,
        "maximum": maximum,
        "readers": readers,
    }


def with_ties(given):
    return given | {"x": given["x"].round().clamp(-3, 1) - 2}


def draw(rng):
    shape = rng.randint(1, 2), rng.choice([3, 8, 24]), rng.randint(1, 20), rng.randint(1, 20)
    size = rng.choice([None, shape[2:], (rng.randint(1, 9), rng.randint(1, 9))])
    return arguments(
        shape, size, not size or rng.random() < 0.5, rng.random() < 0.5, rng.randint(0, 3)
    )


SPECS = [
    Spec(
        "global_pools",
        "global_pools",
        joined(global_pools),
        joined(reference),
        examples=[
            lambda: arguments((2, 3, 4, 5), (3, 2), readers=2),
            lambda: arguments((1, 8, 2, 3), (5, 7), mean=False, readers=9),
            lambda: arguments((2, 5, 3, 3), None, maximum=False),
            lambda: with_ties(arguments((1, 16, 13, 11), (5, 5))),
            lambda: arguments((2, 24, 13, 11), (13, 11), readers=1),
        ],
        draw=draw,
    )
]
