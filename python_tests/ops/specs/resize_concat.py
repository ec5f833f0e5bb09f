from mbaops.ops.resize_concat import resize_concat
from mbaops.reference.resize_concat import resize_concat as reference
from python_tests.ops.contract import Spec, randn


def arguments(n, channels, sizes, size):
    return {"grids": [randn(n, channels, *grid) for grid in sizes], "size": size}


def draw(rng):
    sizes = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(rng.randint(1, 3))]
    size = rng.randint(1, 30), rng.randint(1, 30)
    return arguments(rng.randint(1, 2), rng.choice([1, 7, 8, 36]), sizes, size)


SPECS = [
    Spec(
        "resize_concat",
        "resize_concat",
        resize_concat,
        reference,
        examples=[
            lambda: arguments(2, 2, [(2, 3), (1, 1)], (5, 7)),
            lambda: arguments(1, 67, [(7, 2)], (3, 9)),
            lambda: arguments(2, 16, [(5, 6), (4, 5), (3, 4), (3, 3)], (33, 40)),
        ],
        draw=draw,
    )
]
