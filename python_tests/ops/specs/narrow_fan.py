import torch

from mbaops.ops import dispatch
from mbaops.ops.layout import in_layout_of
from mbaops.ops.narrow_fan import fan_out
from mbaops.reference.narrow_conv import narrow_conv2d
from python_tests.ops.contract import Spec, randn


def joined(x, weights, addends):
    x, *addends = dispatch.autocast(x, *addends)
    return in_layout_of(x, torch.cat(fan_out(x, weights, addends), 1))


def reference(x, weights, addends):
    outs = narrow_conv2d(x, torch.cat(weights))
    return torch.cat([x, outs + torch.cat(addends, 1) if addends else outs], 1)


def arguments(shape, widths, added=True):
    n, c, h, w = shape
    return {
        "x": randn(*shape),
        "weights": [randn(width, c, 1, 1) / c**0.5 for width in widths],
        "addends": [randn(n, width, h, w) for width in widths if added],
    }


def draw(rng):
    shape = rng.randint(1, 2), rng.randint(2, 20), rng.randint(2, 6), rng.randint(2, 12)
    return arguments(shape, rng.sample(range(2, 9), rng.randint(1, 3)), rng.random() < 0.5)


SPECS = [
    Spec(
        "narrow_fan",
        "narrow_fan",
        joined,
        reference,
        examples=[
            lambda: arguments((2, 3, 3, 5), (2, 4)),
            lambda: arguments((1, 18, 4, 9), (5,), added=False),
            lambda: arguments((2, 5, 6, 14), (34, 3)),
        ],
        draw=draw,
        batched=("x", "addends"),
        local=False,
    )
]
