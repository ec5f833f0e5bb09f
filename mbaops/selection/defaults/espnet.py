"""Rules for the layers of the two ESPNets."""

from typing import Any

import torch

from mbaops.selection.defaults.rule import ONE_PASS, Rule, ceil_div
from mbaops.selection.problem import Problem


def _narrow_winograd_pays(p: Problem) -> Any:
    """Compares the multiply-adds for four rows."""
    (outs, ins, *_), width, lanes = p.operand, p.size[1], p.hardware.lanes
    # A channel's transform costs about 220 of them, and staging one of its vectors about 16.
    winograd = ceil_div(width, 4 * lanes) * (36 * ins * outs + 220 * (ins + outs))
    return winograd < ceil_div(width, lanes) * 4 * (9 * ins * outs + 16 * (ins + outs))


def _has_few_pixels(p: Problem) -> Any:
    # In inference on a small weight, one kernel with its epilogue is faster than three ops.
    return p.area <= 36 and (p.training or p.batch * p.channels * p.operand[0] > 1 << 15)


def _esp_rows_are_short(p: Problem) -> Any:
    """Our vectors lie along rows and stock's along channels, so the fuller ones win."""
    if p.cuda or "separable" in p.traits or p.dtype == torch.float16:
        return False
    stride, lanes = p.geometry.stride_w, p.hardware.lanes
    if p.pixels < (96 if p.nhwc else 32) * stride**2:
        return True  # packing the weights would outlast the arithmetic
    if p.dtype == torch.float64:
        return False
    ours, stock = [
        n / (ceil_div(n, lanes) * lanes) for n in (ceil_div(p.size[1], stride), p.out_channels)
    ]
    if p.training or not p.nhwc:
        return ours < 0.5 * stock
    return ours < (1.25 if p.half and p.hardware.bfloat16_instructions else 1) * stock


def _is_small_map(p: Problem) -> Any:
    """An NHWC map counts as small for longer, since it also saves two changes of layout."""
    return not p.cuda and p.area < (5000 if p.nhwc else 600)


RULES: dict[str, list[Rule]] = {
    "narrow_conv": [
        Rule(
            "matmul",
            "channels fill the vectors better than these pixels do",
            lambda p: _has_few_pixels(p) or (p.nhwc and not p.cuda),
        ),
        Rule("winograd", "it needs fewer multiplications", _narrow_winograd_pays),
        Rule("direct", "pixels fill the vectors, however few the channels"),
    ],
    "esp_pyramid": [
        Rule("stock", "arms this wide suit cuDNN", lambda p: p.cuda and p.channels > 64),
        Rule(
            "recompute",
            "separable arms are cheap to compute again, which saves a map",
            lambda p: "separable" in p.traits and "norm" in p.traits,
        ),
        *ONE_PASS,
    ],
    "esp": [
        Rule("stock", "the rows are too short to fill our vectors", _esp_rows_are_short),
        Rule("nchw", "pixels fill the vectors, however few the channels"),
    ],
    "esp_stage": [
        Rule(
            "one_node",
            "one gradient map passes through all blocks",
            lambda p: not _esp_rows_are_short(p),
        )
    ],
    "dbaspp": [
        Rule("nhwc", "the map has too few pixels to fill the vectors", _is_small_map),
        Rule("fan_out", "each map's gradient is written once"),
        Rule("nchw", "each layer reads its inputs without concatenating them"),
    ],
    "image_pyramid": [
        Rule(
            "depthwise",
            "stock's pooling is not vectorised in NCHW",
            lambda p: not (p.cuda or p.half),
        )
    ],
    "resize_grids": [Rule("matmul", "stock spends its time on index arithmetic here")],
    "pyramid_max_pool": [
        Rule("kernel", "it reads the map once for all grids", lambda p: not _is_small_map(p))
    ],
}
