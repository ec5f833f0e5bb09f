import torch

from mbaops.ops.attention import attention
from mbaops.reference.attention import attention as reference
from python_tests.ops.contract import Spec, randn


def arguments(batch, queries, keys, heads, width):
    return {
        "query": randn(batch, queries, heads * width),
        "key_value": randn(batch, keys, 2 * heads * width),
        "heads": heads,
    }


def draw(rng):
    return arguments(
        2, rng.randint(1, 70), rng.randint(2, 70), rng.randint(1, 3), rng.randint(2, 33)
    )


SPECS = [
    Spec(
        "attention",
        "attention",
        attention,
        reference,
        examples=[lambda: arguments(2, 3, 4, 2, 3), lambda: arguments(2, 33, 31, 3, 17)],
        draw=draw,
        batched=("query", "key_value"),
        dtypes=(torch.float32,),
        local=False,
    )
]
