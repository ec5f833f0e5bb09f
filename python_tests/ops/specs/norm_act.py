import torch

from mbaops.ops import norm_act as op
from mbaops.reference import activation as codes
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.norm_act import norm_act as reference
from python_tests.ops.contract import Spec, randn

STATISTICS = ("running_mean", "running_var")
EPILOGUE_TENSORS = (*STATISTICS, "scale", "bias", "slope")


def norm_act(x, epilogue, residual=None):
    parts = x if isinstance(x, list) else [x]
    return op.run(parts, epilogue, residual if residual is None else residual.to(parts[0].dtype))


def epilogue_arguments(channels, activation=codes.PRELU, training=False, norm=True, affine=True):
    """The fields of an Epilogue as keywords, which the contract suite can vary one by one."""
    return {
        "running_mean": randn(channels) if norm else None,
        "running_var": torch.rand(channels, dtype=torch.float64) + 0.5 if norm else None,
        "scale": randn(channels) if affine and norm else None,
        "bias": randn(channels) if affine else None,
        "slope": randn(channels) if activation == codes.PRELU else None,
        "activation": activation,
        "training": training,
    }


def with_epilogue(function):
    def call(x, running_mean, running_var, scale, bias, slope, activation, training, **others):
        epilogue = Epilogue(
            running_mean, running_var, scale, bias, slope, 1e-3, activation, training
        )
        return function(x, epilogue=epilogue, **others)

    return call


def arguments(shape, activation, training, residual=False, more=(), **options):
    n, c, h, w = shape
    x = 2 * randn(*shape) + 1
    return {
        "x": [x, *(randn(n, count, h, w) for count in more)] if more else x,
        "residual": randn(n, c + sum(more), h, w) if residual else None,
        **epilogue_arguments(c + sum(more), activation, training, **options),
    }


def draw(rng):
    shape = (
        rng.randint(2, 3),
        rng.choice([1, 3, 8, 17, 40]),
        rng.randint(2, 9),
        rng.randint(2, 35),
    )
    more = rng.choice([(), (), (3,), (16, 1)])
    residual, training = rng.random() < 0.4, rng.random() < 0.6
    return arguments(shape, rng.randrange(6), training, residual, more, affine=rng.random() < 0.8)


def spec(name, training):
    return Spec(
        name,
        "norm_act",
        with_epilogue(norm_act),
        with_epilogue(reference),
        examples=[
            lambda: arguments((2, 3, 4, 5), codes.PRELU, training, residual=True),
            lambda: arguments((2, 33, 5, 7), codes.RELU, training, residual=True),
            lambda: arguments((1, 2, 182, 181), codes.RELU6, training),
            lambda: arguments((9, 20, 1, 1), codes.HARDSWISH, training, more=(3,)),
            lambda: arguments((3, 16, 8, 8), codes.SILU, training, affine=False),
            lambda: arguments((2, 8, 3, 11), codes.NONE, training, residual=True),
            lambda: arguments((2, 5, 3, 11), codes.PRELU, training, norm=False),
            lambda: arguments((2, 16, 13, 19), codes.PRELU, training, more=(3,)),
        ],
        draw=draw,
        constants=STATISTICS,
        wide=EPILOGUE_TENSORS,
        batched=("x", "residual"),
    )


SPECS = [spec("norm_act_training", True), spec("norm_act_evaluation", False)]
