from functools import partial

import torch
import torch.nn.functional as F

from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.resize import resize
from python_tests.ops.contract import Spec, randn


def on_the_kernel(x, **options):
    """`resize` leaves NCHW maps to stock PyTorch."""
    return in_layout_of(x, resize(to_nhwc(x), **options))


def reference(x, **options):
    return F.interpolate(x, mode="bilinear", **options)


def arguments(shape, size, align_corners=False):
    return {"x": randn(*shape), "size": size, "align_corners": align_corners}


def draw(rng):
    shape = (rng.randint(1, 2), rng.choice([8, 21, 70]), rng.randint(1, 9), rng.randint(2, 9))
    return arguments(shape, [side + rng.randint(1, 30) for side in shape[2:]], rng.random() < 0.5)


SPECS = [
    Spec(
        "resize",
        "resize",
        on_the_kernel,
        reference,
        examples=[
            partial(arguments, (2, 8, 2, 3), (5, 4)),
            partial(arguments, (3, 70, 6, 3), (7, 41), True),
            partial(arguments, (2, 21, 16, 17), (64, 68)),
        ],
        draw=draw,
        dtypes=(torch.float32,),
    )
]
