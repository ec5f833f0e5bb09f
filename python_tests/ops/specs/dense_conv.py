import torch

from mbaops.ops import dense_conv
from mbaops.reference import activation as codes
from mbaops.reference.dense_conv import dense_conv2d as reference_conv2d
from mbaops.reference.epilogue import NO_EPILOGUE
from python_tests.ops.contract import Spec, geometry, randn
from python_tests.ops.specs.norm_act import (
    EPILOGUE_TENSORS,
    STATISTICS,
    epilogue_arguments,
    with_epilogue,
)


def dense_conv2d(x, weight, stride=1, padding=0, dilation=1, epilogue=NO_EPILOGUE, residual=None):
    residual = residual if residual is None else residual.to(x.dtype)
    return dense_conv.run(x, weight, geometry(stride, padding, dilation), epilogue, residual)


def arguments(shape, outs, kernel=3, stride=1, dilation=1, residual=False, activation=codes.NONE):
    """With an activation comes a norm, and otherwise a bias."""
    size = [(side - 1) // stride + 1 for side in shape[2:]]
    return {
        "x": randn(*shape),
        "weight": randn(outs, shape[1], kernel, kernel) / (kernel * shape[1] ** 0.5),
        "stride": stride,
        "padding": dilation * (kernel // 2),
        "dilation": dilation,
        "residual": randn(shape[0], outs, *size) if residual else None,
        **epilogue_arguments(outs, activation, norm=activation != codes.NONE),
    }


def draw(rng):
    shape = (rng.randint(1, 2), rng.choice([3, 48, 65]), rng.randint(9, 24), rng.randint(9, 24))
    kernel, stride, dilation = rng.choice([1, 3]), rng.choice([1, 1, 2]), rng.randint(1, 3)
    return arguments(shape, rng.choice([21, 48, 70]), kernel, stride, dilation, rng.random() < 0.5)


SPECS = [
    Spec(
        "dense_conv2d",
        "dense_conv dense_conv_backward",
        with_epilogue(dense_conv2d),
        with_epilogue(reference_conv2d),
        examples=[
            lambda: arguments((1, 48, 16, 20), 48),
            lambda: arguments((2, 70, 15, 11), 50, kernel=1, residual=True),
            lambda: arguments((2, 64, 25, 25), 64, kernel=1, stride=2),
            lambda: arguments((2, 64, 12, 11), 64, dilation=12),
            lambda: arguments((2, 256, 3, 4), 260, dilation=2, residual=True),
            lambda: arguments((2, 270, 13, 25), 43, dilation=12, residual=True),
            *(
                lambda kernel=kernel, kind=kind: arguments(
                    (2, 9, 5, 7), 19, kernel, 1, 1, True, kind
                )
                for kernel in (1, 3)
                for kind in range(1, 6)
            ),
            lambda: arguments((2, 3, 5, 101), 70, stride=2),
            lambda: arguments((1, 67, 23, 16), 70, dilation=2, residual=True),
        ],
        draw=draw,
        constants=STATISTICS,
        wide=EPILOGUE_TENSORS,
        dtypes=(torch.float32,),
        local=False,
    ),
]
