import torch

from mbaops.ops.mrb import mrb, mrb_hidden
from mbaops.reference.mrb import mrb as reference_mrb
from mbaops.reference.mrb import mrb_hidden as reference_hidden
from python_tests.ops.contract import Spec, randn

DTYPES = (torch.float32, torch.float64, torch.bfloat16)


def weights(channels, hidden, out, bias=True):
    """Scaled so that both Hardswishes see all three of their pieces."""
    return {
        "w_expand": 2 * randn(hidden, channels, 1, 1) / channels**0.5,
        "b_expand": randn(hidden) if bias else None,
        "w_depthwise": randn(hidden, 1, 3, 3) / 2,
        "b_depthwise": randn(hidden) if bias else None,
        "w_project": randn(out, hidden, 1, 1) / hidden**0.5,
        "b_project": randn(out) if bias else None,
    }


def arguments(shape, hidden, out, bias=True, residual=False):
    return {
        "x": randn(*shape),
        **weights(shape[1], hidden, out, bias),
        "residual": randn(shape[0], out, *shape[2:]) if residual else None,
    }


def draw(rng):
    shape = (rng.randint(1, 3), rng.choice([2, 8, 17]), rng.randint(2, 12), rng.randint(2, 12))
    hidden, out = rng.choice([15, 16, 33, 64]), rng.choice([2, 8, 31])
    return arguments(shape, hidden, out, rng.random() < 0.7, rng.random() < 0.5)


def hidden_arguments(*shape):
    return {
        "hidden": 2 * randn(*shape),
        "w_depthwise": randn(shape[1], 1, 3, 3) / 2,
        "b_depthwise": randn(shape[1]),
    }


SPECS = [
    Spec(
        "mrb",
        "mrb mrb_backward",
        mrb,
        reference_mrb,
        examples=[
            lambda: arguments((2, 3, 4, 5), 6, 4, residual=True),
            lambda: arguments((9, 16, 1, 1), 64, 16),
            lambda: arguments((1, 8, 5, 67), 40, 8, bias=False),
            lambda: arguments((3, 33, 3, 2), 150, 70, residual=True),
            lambda: arguments((1, 136, 2, 3), 512, 8),  # on a GPU, blocks share the hidden channels
            lambda: arguments((1, 32, 19, 13), 160, 32),
        ],
        draw=draw,
        errors=[
            (
                lambda a: {"w_expand": a["w_expand"][:, 1:]},
                r"w_expand must have shape \(hidden, 3,",
            ),
            (lambda a: {"w_expand": a["w_expand"][:0]}, "w_expand must not be empty"),
            (lambda a: {"w_depthwise": a["w_depthwise"][..., 1:]}, r"must have shape \(6, 1, 3, 3"),
            (lambda a: {"w_project": a["w_project"].double()}, "w_project must have dtype"),
            (lambda a: {"b_project": a["b_expand"]}, r"b_project must have shape \(4\)"),
            (lambda a: {"residual": a["x"]}, r"residual must have shape \(2, 4, 4, 5\)"),
        ],
        batched=("x", "residual"),
        dtypes=DTYPES,
        chained=True,
    ),
    Spec(
        "mrb_hidden",
        "mrb_hidden",
        mrb_hidden,
        reference_hidden,
        examples=[lambda: hidden_arguments(2, 3, 4, 5), lambda: hidden_arguments(3, 35, 21, 9)],
        draw=lambda rng: hidden_arguments(2, rng.choice([8, 33]), *rng.sample(range(1, 12), 2)),
    ),
]
