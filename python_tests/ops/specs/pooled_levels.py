from mbaops.ops.pooled_levels import filter_sizes, pooled_levels
from mbaops.reference.pooled_levels import pooled_levels as reference
from python_tests.ops.contract import Spec, randn


def arguments(shape, pooling, ratios=(1, 2, 4, 8)):
    channels, parameters = shape[1], []
    for size in filter_sizes(pooling, ratios):
        parameters += [randn(channels, 1, size, size) / size, randn(channels)]
    return {"x": randn(*shape), "parameters": parameters, "pooling": pooling, "ratios": ratios}


def with_ties(given):
    return given | {"x": given["x"].round() - 9}


def draw(rng):
    shape = rng.randint(1, 2), rng.choice([17, 24]), rng.randint(1, 14), rng.randint(1, 21)
    ratios = rng.sample([1, 2, 4, 6, 8], rng.randint(1, 3))
    return arguments(shape, rng.choice(["avg", "max", "conv"]), ratios)


SPECS = [
    Spec(
        "pooled_levels",
        "pooled_levels",
        pooled_levels,
        reference,
        examples=[
            lambda: arguments((2, 3, 3, 5), "conv", (1, 2)),
            lambda: with_ties(arguments((1, 8, 11, 20), "max")),
            lambda: arguments((2, 72, 3, 9), "avg"),
            lambda: arguments((2, 8, 13, 17), "conv"),
        ],
        draw=draw,
        wide=("parameters",),
    )
]
