from functools import partial

import torch

import mbaops
from mbaops.ops import depthwise
from mbaops.reference import activation as codes
from mbaops.reference.norm_act import norm_act
from python_tests.ops.contract import Spec, geometry, randn
from python_tests.ops.specs.norm_act import (
    EPILOGUE_TENSORS,
    STATISTICS,
    epilogue_arguments,
    with_epilogue,
)


def arguments(shape, kernel=3, stride=1, padding=0, dilation=1, bias=True):
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    return {
        "x": randn(*shape),
        "weight": randn(shape[1], 1, *kernel),
        "bias": randn(shape[1]) if bias else None,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }


def draw(rng):
    def pair(*choices):
        first = rng.choice(choices)
        return first, first if rng.random() < 0.6 else rng.choice(choices)

    kernel, dilation = pair(1, 2, 3, 3, 3, 4, 5, 7, 9), pair(1, 1, 2, 3, 9)
    stride = pair(1, 1, 2, 3)
    spans = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    padding = [rng.choice([0, span // 2, span // 2, span + 1]) for span in spans]
    size = [max(rng.randint(1, 36), s + 1 - 2 * p) for s, p in zip(spans, padding, strict=True)]
    size[1] += 40 * (size[0] < 8)
    shape = (rng.randint(1, 2), rng.choice([1, 2, 3, 8, 17, 32]), *size)
    return arguments(shape, kernel, stride, padding, dilation, bias=rng.random() < 0.5)


def add_epilogue(shape, *settings, activation=codes.PRELU, **options):
    return arguments(shape, *settings, **options) | epilogue_arguments(shape[1], activation)


def fused(x, weight, epilogue, **settings):
    return depthwise.run(x, weight, geometry(**settings), epilogue)


def in_two_steps(x, weight, epilogue, **settings):
    return norm_act(mbaops.reference.depthwise_conv2d(x, weight, **settings), epilogue)


SPECS = [
    Spec(
        "depthwise_conv2d",
        "depthwise depthwise_backward",
        mbaops.ops.depthwise_conv2d,
        mbaops.reference.depthwise_conv2d,
        examples=[
            lambda: arguments((2, 3, 5, 6), padding=2, dilation=2),
            lambda: arguments((1, 3, 37, 64), padding=1),
            lambda: arguments((1, 33, 9, 31), padding=1, bias=False),
            lambda: arguments((1, 8, 33, 33), padding=12, dilation=12),
            lambda: arguments((2, 16, 7, 7), padding=24, dilation=24),
            lambda: arguments((3, 5, 1, 1), padding=1),
            lambda: arguments((1, 8, 17, 40), stride=2, padding=1),
            lambda: arguments((1, 17, 11, 14), 5, stride=2, padding=2),
            lambda: arguments((1, 8, 12, 18), 5, padding=4, dilation=2),
            lambda: arguments((1, 4, 14, 14), 7, padding=3),
            lambda: arguments((2, 70, 7, 7), 5, padding=2),
            lambda: arguments((2, 3, 16, 24), 8, stride=8),
            lambda: arguments((2, 4, 9, 9), 9),
            lambda: arguments((1, 2, 8, 21), (2, 4), (3, 1), (0, 5), (2, 3)),
            lambda: arguments((2, 16, 11, 13), padding=1),
            lambda: arguments((2, 20, 13, 19), padding=2, dilation=2),
            lambda: arguments((2, 3, 4, 53), padding=1),
            lambda: arguments((1, 25, 3, 50), 2, padding=(4, 1), dilation=(3, 1)),
            lambda: arguments((1, 17, 5, 51), stride=2, padding=1),
            lambda: arguments((1, 256, 3, 15), stride=2, padding=1),
            lambda: arguments((2, 5, 7, 26), 1, stride=3),
            lambda: arguments((2, 5, 12, 17), dilation=2),
            lambda: arguments((1, 9, 6, 7), 5, padding=(4, 1)),
            # Many tests take only the last example, so a GPU must run it on our kernel.
            lambda: arguments((2, 19, 9, 26), padding=3, dilation=3),
        ],
        draw=draw,
        errors=[
            (lambda a: {"weight": a["weight"][1:]}, r"weight must have shape \(3, 1, kH, kW\)"),
            (lambda a: {"weight": a["weight"].double()}, "weight must have dtype torch.float32"),
            (lambda a: {"weight": a["weight"].to("meta")}, "weight must be on device cpu"),
            (lambda a: {"weight": a["weight"][:, :, :0]}, "weight must not be empty"),
            (lambda a: {"bias": a["bias"][1:]}, r"bias must have shape \(3\), got \(2,\)"),
            (lambda a: {"stride": 0}, "stride must be from 1"),
            (lambda a: {"stride": 1.5}, "stride must be an integer"),
            (lambda a: {"padding": -1}, "padding must be from 0"),
            (lambda a: {"padding": "full"}, "padding must be 'same'"),
            (lambda a: {"dilation": (1, 2, 3)}, "dilation must be an integer or a pair"),
            (lambda a: {"dilation": 2**40}, "dilation must be from 1"),
            (lambda a: {"dilation": 50}, "must be at least as large as the kernel"),
        ],
    ),
    Spec(
        "depthwise_with_epilogue",
        "depthwise",
        with_epilogue(fused),
        with_epilogue(in_two_steps),
        examples=[
            lambda: add_epilogue((2, 3, 5, 6), padding=2, dilation=2),
            *(partial(add_epilogue, (1, 19, 5, 49), 3, 1, 1, activation=kind) for kind in range(6)),
            lambda: add_epilogue((1, 128, 5, 49), 3, 2, 1, activation=codes.HARDSWISH),
            lambda: add_epilogue((2, 17, 7, 7), 5, 2, 2, activation=codes.SILU),
            lambda: add_epilogue((2, 32, 11, 13), 7, 1, 3),
        ],
        draw=lambda rng: add_epilogue(
            (2, rng.choice([2, 9, 32]), *rng.sample(range(3, 30), 2)),
            3,
            rng.randint(1, 2),
            1,
            activation=rng.randrange(6),
        ),
        constants=STATISTICS,
        wide=EPILOGUE_TENSORS,
        dtypes=(torch.float32, torch.float64),
        local=False,  # in the gradients of the epilogue's parameters
    ),
]
