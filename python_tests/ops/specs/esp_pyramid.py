import torch

from mbaops.ops import esp_block
from mbaops.ops import esp_pyramid as op
from mbaops.reference import activation as codes
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.reference.esp_pyramid import esp_pyramid as reference
from mbaops.reference.narrow_conv import narrow_conv2d
from python_tests.ops.contract import Spec, randn
from python_tests.ops.specs.norm_act import (
    EPILOGUE_TENSORS,
    STATISTICS,
    epilogue_arguments,
    with_epilogue,
)

DENSE, SEPARABLE = False, True


def esp_pyramid(x, weights, depthwise=(), residual=None, epilogue=NO_EPILOGUE):
    return op.run(x, [*weights, *depthwise], residual, epilogue)


def arguments(shape, separable, extra=0, residual=True):
    """`extra` is how much wider the first arm is than the others."""
    n, c, h, w = shape
    side = 1 if separable else 3
    return {
        "x": randn(*shape),
        "weights": [randn(c if i else c + extra, c, side, side) / (3 * c**0.5) for i in range(5)],
        "depthwise": [randn(c, 1, 3, 3) for _ in range(5 * separable)],
        "residual": randn(n, 5 * c + extra, h, w) if residual else None,
    }


def add_epilogue(given, **options):
    return given | epilogue_arguments(sum(len(weight) for weight in given["weights"]), **options)


def draw(rng):
    shape = (rng.randint(1, 2), rng.choice([2, 4, 7]), rng.randint(2, 20), rng.randint(2, 36))
    return arguments(shape, rng.random() < 0.5, rng.randint(0, 4), rng.random() < 0.5)


def block(x, reduce, weights, depthwise, residual, epilogue):
    return esp_block.run(x, reduce, [*weights, *depthwise], residual, epilogue)


def reference_block(x, reduce, weights, depthwise, residual, epilogue):
    padding = reduce.shape[2] // 2
    reduced = narrow_conv2d(x, reduce, 1 + padding, padding)
    return reference(reduced, weights, depthwise, x if residual else None, epilogue)


def block_arguments(shape, outs, stride, separable, **options):
    """A slope near 1 keeps single roundings at the PReLU's kink from deciding the error."""
    ins, side = shape[1], 2 * stride - 1
    given = add_epilogue(arguments((1, outs // 5, 1, 1), separable, outs % 5), **options)
    return given | {
        "x": randn(*shape),
        "reduce": randn(outs // 5, ins, side, side) / (side * ins**0.5),
        "residual": stride == 1 and ins == outs,
        "slope": 1 + given["slope"] / 100,
    }


def draw_block(rng):
    shape = rng.randint(1, 2), rng.choice([7, 11]), rng.randint(2, 9), rng.randint(2, 12)
    return block_arguments(shape, 11, rng.randint(1, 2), rng.random() < 0.5)


# A NaN may reach more of a weight's gradient than in stock. test_esp_pyramid.py holds the maps to
# stock's, and checks the epilogue in half types, where it rounds more than once.
SPECS = [
    Spec(
        "esp_pyramid",
        "esp_pyramid",
        esp_pyramid,
        reference,
        examples=[
            lambda: arguments((2, 2, 3, 5), DENSE, 1),
            lambda: arguments((1, 25, 5, 18), DENSE, 3),
            lambda: arguments((1, 25, 5, 18), SEPARABLE, 3),
            lambda: arguments((1, 12, 18, 17), DENSE, 4, residual=False),
            lambda: arguments((1, 12, 18, 17), SEPARABLE, 4),
            lambda: arguments((2, 3, 1, 1), DENSE, -1),
            lambda: arguments((1, 2, 70, 3), DENSE),
            lambda: arguments((1, 2, 70, 3), SEPARABLE, residual=False),
            lambda: arguments((1, 2, 2, 600), SEPARABLE),
            lambda: arguments((2, 3, 19, 33), DENSE, 2),
        ],
        draw=draw,
        batched=("x", "residual"),
        local=False,
    ),
    Spec(
        "esp_pyramid_with_epilogue",
        "esp_pyramid",
        with_epilogue(esp_pyramid),
        with_epilogue(reference),
        examples=[
            lambda: add_epilogue(arguments((2, 2, 3, 5), SEPARABLE, 1), training=True),
            lambda: add_epilogue(arguments((2, 4, 5, 18), DENSE, 1), training=True),
            lambda: add_epilogue(arguments((1, 4, 5, 18), DENSE, 2)),
            lambda: add_epilogue(
                arguments((1, 2, 9, 3), SEPARABLE), activation=codes.SILU, norm=False
            ),
            lambda: add_epilogue(arguments((2, 3, 19, 33), SEPARABLE, 2)),
        ],
        draw=lambda rng: add_epilogue(draw(rng), training=rng.random() < 0.5),
        constants=STATISTICS,
        wide=EPILOGUE_TENSORS,
        batched=("x", "residual"),
        dtypes=(torch.float32, torch.float64),
        local=False,
    ),
    Spec(
        "esp_block",
        "esp_block",
        with_epilogue(block),
        with_epilogue(reference_block),
        examples=[
            lambda: block_arguments((2, 11, 4, 6), 11, 1, DENSE),
            lambda: block_arguments((2, 5, 7, 13), 16, 2, SEPARABLE),
        ],
        draw=draw_block,
        # In half types, chance decides the error of these few values' gradients. The specs of the
        # block's two parts check them, and so does cuda/test_espnet.py.
        constants=(*EPILOGUE_TENSORS, "reduce", "weights", "depthwise"),
        wide=EPILOGUE_TENSORS,
        local=False,
    ),
]
