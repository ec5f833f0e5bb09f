from mbaops.ops import narrow_conv
from mbaops.reference import activation as codes
from mbaops.reference.narrow_conv import narrow_conv2d as reference
from python_tests.ops.contract import Spec, randn
from python_tests.ops.specs.norm_act import (
    EPILOGUE_TENSORS,
    STATISTICS,
    epilogue_arguments,
    with_epilogue,
)


def narrow_conv2d(x, *arguments, **options):
    return narrow_conv.run(x if isinstance(x, list) else [x], *arguments, **options)


def arguments(
    shape, outs, kernel, stride=1, padding=0, transposed=False, more=(), size=None, **epilogue
):
    n, c, h, w = shape
    x, ins = randn(*shape), c + sum(more)
    return {
        "x": [x, *(randn(n, count, h, w) for count in more)] if more else x,
        "weight": randn(*((ins, outs) if transposed else (outs, ins)), kernel, kernel) / ins**0.5,
        "stride": stride,
        "padding": padding,
        "transposed": transposed,
        "size": size,
        **epilogue_arguments(outs, **epilogue),
    }


def draw(rng):
    kernel = rng.randint(1, 3)
    shape = (rng.randint(1, 2), rng.choice([1, 3, 12]), rng.randint(4, 20), rng.randint(4, 70))
    geometry = (kernel, rng.randint(1, 2), rng.randrange(kernel), rng.random() < 0.5)
    more, size = rng.choice([(), (2,), (5, 1)]), rng.choice([None, None, (3, 17)])
    return arguments(shape, rng.choice([2, 5, 7, 25]), *geometry, more, size)


SPECS = [
    Spec(
        "narrow_conv2d",
        "narrow_conv",
        with_epilogue(narrow_conv2d),
        with_epilogue(reference),
        examples=[
            lambda: arguments((2, 3, 5, 6), 4, 3, 2, 1),
            lambda: arguments((1, 28, 21, 31), 25, 1, more=(7,), norm=False),
            lambda: arguments((2, 5, 1, 1), 6, 1),
            lambda: arguments((1, 19, 33, 65), 12, 3, 2, 1, training=True),
            lambda: arguments((2, 7, 9, 17), 7, 2, 2, transposed=True, size=(17, 33)),
            lambda: arguments((1, 2, 5, 300), 3, 3, 2, 1, transposed=True),
            lambda: arguments((1, 2, 3, 600), 13, 3, 1, 1, activation=codes.RELU),
            lambda: arguments((1, 3, 9, 9), 4, 5, 3, 2),
            lambda: arguments((1, 21, 22, 47), 21, 3, 1, 1, more=(16,)),
            lambda: arguments((2, 5, 19, 33), 7, 3, 1, 1, more=(3,)),
        ],
        draw=draw,
        constants=STATISTICS,
        wide=EPILOGUE_TENSORS,
        local=False,  # in the weight's gradient; test_narrow_conv.py holds the maps to stock's
    )
]
