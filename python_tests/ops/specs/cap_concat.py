import mbaops
from python_tests.ops.contract import Spec, randn


def arguments(n, widths, h, w):
    return {"branches": [randn(n, c, h, w) for c in widths], "weights": randn(len(widths))}


def draw(rng):
    widths = [rng.choice([1, 3, 8, 16, 25]) for _ in range(rng.randint(2, 6))]
    return arguments(rng.randint(1, 3), widths, rng.randint(1, 12), rng.randint(1, 17))


SPECS = [
    Spec(
        "cap_concat",
        "cap_concat",
        mbaops.ops.cap_concat,
        mbaops.reference.cap_concat,
        examples=[
            lambda: arguments(2, [2, 3, 1], 3, 4),
            lambda: arguments(1, [5], 4, 4),
            lambda: arguments(2, [2, 1] * 40, 2, 3),
            lambda: arguments(2, [3, 0, 4], 2, 5),
            lambda: arguments(2, [32, 16, 8], 8, 8),
            lambda: arguments(3, [31, 12, 33], 13, 15),
        ],
        draw=draw,
        wide=("weights",),
        errors=[
            (lambda a: {"branches": []}, "branches must hold at least one"),
            (lambda a: {"branches": a["branches"][0]}, "branches must be a list"),
            (
                lambda a: {"branches": [*a["branches"][:2], a["branches"][2][..., 1:]]},
                r"branches\[2\] must have shape \(2, C, 3, 4\)",
            ),
            (lambda a: {"weights": a["weights"][1:]}, r"weights must have shape \(3\)"),
            (lambda a: {"weights": a["weights"].long()}, "weights must have dtype"),
        ],
    )
]
