"""Rules for norms, layouts, resizing, and the blocks of backbones and MPFA."""

from typing import Any

from mbaops.selection.defaults.dense import lacks_onednn
from mbaops.selection.defaults.rule import ONE_PASS, Rule
from mbaops.selection.problem import Problem


def _stock_norm_pays(p: Problem) -> Any:
    small = p.pixels * p.out_channels < 1 << 15
    return not p.cuda and small and not (p.training and "norm" in p.traits)


def _only_joins(p: Problem) -> Any:
    return p.training and "norm" not in p.traits and "activation" not in p.traits


def _is_lone_prelu(p: Problem) -> Any:
    return p.cuda and p.traits == ("activation", "one_slope")


def _trunk_prefers_nhwc(p: Problem) -> Any:
    # Where stock runs the convolutions, it copies their weights to NHWC at each call.
    on_stock = not (p.cuda or p.float32 or (p.half and lacks_onednn(p)))
    return not on_stock or p.pixels >= (400 if p.training else 200) ** 2


RULES: dict[str, list[Rule]] = {
    "norm_act": [
        Rule("stock", "stock finishes a map this small sooner than we start", _stock_norm_pays),
        Rule("stock", "torch.cat has a free backward pass", _only_joins),
        Rule("stock", "the kernel would need a copy of the slope for each channel", _is_lone_prelu),
        *ONE_PASS,
    ],
    "change_layout": [Rule("kernel", "it transposes in registers", lambda p: p.values >= 1 << 15)],
    "resize_taps": [Rule("kernel", "it builds no resized map")],
    "resize": [Rule("kernel", "channels fill the vectors", lambda p: p.channels >= 8)],
    "upsample_cross_entropy": ONE_PASS,
    "upsample_class_sums": ONE_PASS,
    "upsample_argmax": ONE_PASS,
    "trunk": [Rule("nhwc", "the trunk's convolutions are faster in NHWC", _trunk_prefers_nhwc)],
    "mpfa": [Rule("joined", "five 1x1 convolutions read the wide map once")],
    "resize_concat": [Rule("kernel", "one launch resizes all grids, and no gradient is scattered")],
    "pyramid_avg_pool": [Rule("kernel", "it reads the map once for all windows")],
}
