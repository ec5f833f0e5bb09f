from mbaops.ops.omrb import omrb
from mbaops.reference.omrb import omrb as reference_omrb
from python_tests.ops.contract import Spec, randn
from python_tests.ops.specs.mrb import DTYPES, weights

_NORMS = ("bn_weight", "bn_bias", "running_mean", "running_var", "ln_weight", "ln_bias")


def arguments(shape, width, training):
    return {
        "x": randn(*shape) + 0.5,
        "w_overlap": randn(width, shape[1], 1, 1) / shape[1] ** 0.5,
        **{name: 1 + randn(width).tanh() / 2 for name in _NORMS},
        **weights(width, 2 * width, width),
        "training": training,
        "momentum": 0.3,
    }


def spec(name, training):
    def draw(rng):
        shape = (rng.randint(2, 3), rng.choice([5, 16]), rng.randint(3, 9), rng.randint(3, 9))
        return arguments(shape, rng.choice([8, 15, 32, 33]), training)

    return Spec(
        name,
        "omrb_paths" if training else "omrb_paths omrb",
        omrb,
        reference_omrb,
        examples=[
            lambda: arguments((2, 3, 4, 5), 6, training),
            lambda: arguments((2, 9, 3, 3), 70, training),
            lambda: arguments((2, 24, 11, 9), 32, training),
        ],
        draw=draw,
        errors=[
            (lambda a: {"w_overlap": a["w_overlap"][:, 1:]}, r"w_overlap must have shape \(C, 3,"),
            (lambda a: {"ln_bias": a["ln_bias"][1:]}, r"ln_bias must have shape \(6\)"),
            (lambda a: {"running_var": None}, "running_var must be a tensor"),
            (lambda a: {"dropout": 2, "training": True}, "dropout must be from 0 to 1"),
            (lambda a: {"x": a["x"][:1, :, :1, :1], "training": True}, "more than one value"),
        ],
        constants=("running_mean", "running_var"),
        wide=_NORMS,
        dtypes=DTYPES,
        chained=True,
    )


SPECS = [spec("omrb_training", True), spec("omrb_evaluation", False)]
