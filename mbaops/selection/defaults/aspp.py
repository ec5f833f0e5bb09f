"""Rules for the pyramids and the decoder of DeepLab."""

from typing import Any

from mbaops.selection.defaults.rule import ONE_PASS, Rule
from mbaops.selection.problem import Problem


def _has_narrow_branches(p: Problem) -> Any:
    narrow = p.nhwc and p.out_channels <= 16 * p.operand[0]
    return not p.cuda and narrow and p.pixels * p.out_channels >= 1 << 17


RULES: dict[str, list[Rule]] = {
    "aspp": [
        Rule("joined", "like branches share their launches", lambda p: p.cuda),
        Rule(
            "sum",
            "it never builds the concatenation",
            lambda p: p.pixels > (2048 if p.half else 64),
        ),
    ],
    "pooling_transformer": [Rule("fused", "its levels share their launches", lambda p: p.cuda)],
    "global_pools": ONE_PASS,
    "pooled_levels": ONE_PASS,
    "layer_norm": ONE_PASS,
    "global_max_pool": [
        Rule("adaptive", "amax takes five passes backward", lambda p: p.training and not p.cuda)
    ],
    "decoder": [
        Rule(
            "taps",
            "it convolves the context before enlarging it",
            lambda p: "frozen" in p.traits or p.pixels >= 2048,
        )
    ],
    "separable_decoder": [
        Rule(
            "taps",
            "nine taps of the context take fewer multiplications than one of its enlargement",
            lambda p: 9 * p.operand[2] * p.operand[3] < p.area and p.pixels >= 2048,
        )
    ],
    "attention": [Rule("kernel", "it runs on our matrix product")],
    "cap_concat": [
        Rule("stock", "the branches are too narrow to fill a vector", _has_narrow_branches),
        *ONE_PASS,
    ],
}
