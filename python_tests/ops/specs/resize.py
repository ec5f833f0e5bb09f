from functools import partial

import torch
import torch.nn.functional as F

from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.resize import resize, resize_taps
from python_tests.ops.contract import Spec, randn


def on_the_kernel(x, **options):
    """`resize` leaves NCHW maps to stock PyTorch."""
    return in_layout_of(x, resize(to_nhwc(x), **options))


def taps_in_layout(x, **options):
    """The kernel's result is NHWC for any input."""
    return in_layout_of(x, resize_taps(x, **options))


def reference(x, **options):
    return F.interpolate(x, mode="bilinear", **options)


def taps_reference(x, **options):
    taps = F.pad(reference(x, **options), (1, 1, 1, 1)).unflatten(1, (3, 3, -1))
    height, width = options["size"]
    return sum(
        taps[:, column, row, :, row : row + height, column : column + width]
        for column in range(3)
        for row in range(3)
    )


def arguments(shape, size, align_corners=False):
    return {"x": randn(*shape), "size": size, "align_corners": align_corners}


def draw(rng):
    shape = (rng.randint(1, 2), rng.choice([8, 21, 70]), rng.randint(1, 9), rng.randint(2, 9))
    return arguments(shape, [side + rng.randint(1, 30) for side in shape[2:]], rng.random() < 0.5)


def draw_taps(rng):
    shape = (rng.randint(1, 2), 9 * rng.choice([1, 8, 70]), rng.randint(1, 6), rng.randint(1, 6))
    return arguments(shape, [rng.randint(1, 20), rng.randint(1, 20)], rng.random() < 0.5)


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
    ),
    Spec(
        "resize_taps",
        "resize_taps",
        taps_in_layout,
        taps_reference,
        examples=[
            partial(arguments, (2, 18, 2, 3), (5, 4)),
            partial(arguments, (2, 9 * 70, 5, 3), (20, 12), True),
        ],
        draw=draw_taps,
        dtypes=(torch.float32,),
    ),
]
