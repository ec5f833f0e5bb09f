import torch

from mbaops.ops import linear
from mbaops.reference.linear import linear as reference
from python_tests.ops.contract import Spec, randn


def arguments(shape, outs, residual=False):
    return {
        "x": randn(*shape),
        "weight": randn(outs, shape[-1]) / shape[-1] ** 0.5,
        "bias": randn(outs),
        "residual": randn(*shape[:-1], outs) if residual else None,
    }


def draw(rng):
    shape = (2, rng.randint(30, 90), rng.choice([130, 257]))
    return arguments(shape, rng.choice([135, 200]), rng.random() < 0.5)


SPECS = [
    Spec(
        "linear",
        "matmul",
        linear.run,
        reference,
        examples=[
            lambda: arguments((2, 64, 96), 90, residual=True),
            lambda: arguments((31, 33), 32),
            lambda: arguments((3, 50, 530), 70, residual=True),
        ],
        draw=draw,
        batched=("x", "residual"),
        dtypes=(torch.float32,),
    )
]
