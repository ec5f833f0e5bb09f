"""Rules for the layers of the two ESPNets."""

from typing import Any

import torch

from mbaops.selection.defaults.rule import ONE_PASS, Rule, ceil_div
from mbaops.selection.problem import Problem

# The multiply-adds that Muon may spend on padding to save one batch, which is about 25 operators.
MUON_PADDING = {"cpu": 500_000, "gpu": 1_000_000_000}
# The widest layers that suit our CUDA kernels. Wider ones would read their input several times.
_NARROW = 64


def has_tensor_cores(p: Problem) -> bool:
    """Whether our convolutions can run on tensor cores."""
    return p.hardware.architecture >= 80 and (p.half or "tf32" in p.traits)


def _pyramid_suits_cudnn(p: Problem) -> Any:
    if not p.cuda or p.channels > _NARROW:
        return p.cuda
    # Without tensor cores, separable arms cost our kernel as much as dense ones, and cuDNN can use
    # a T4's tensor cores for half types. Launches decide on small maps, and memory on narrow ones.
    wasteful = not has_tensor_cores(p) and ("separable" in p.traits or p.half)
    return wasteful and p.channels > 16 and p.pixels > 4096


def _winograd_pays(p: Problem, ins: int, outs: int, extra_rows: int, staging: int) -> Any:
    """Compares the multiply-adds of a 3x3.

    Winograd costs as much as on a map with ``extra_rows``, and about 220 for each transform of a
    channel. The direct kernel spends ``staging`` on each vector of a channel.
    """
    (height, width), lanes = p.size, p.hardware.lanes
    winograd = ceil_div(width, 4 * lanes) * (36 * ins * outs + 220 * (ins + outs))
    direct = ceil_div(width, lanes) * 4 * (9 * ins * outs + staging * (ins + outs))
    return winograd * (height + extra_rows) < direct * height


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
            lambda p: not p.cuda and (_has_few_pixels(p) or p.nhwc),
        ),
        Rule(
            "winograd",
            "it needs fewer multiplications",
            lambda p: _winograd_pays(p, p.operand[1], p.operand[0], extra_rows=0, staging=16),
        ),
        Rule("direct", "pixels fill the vectors, however few the channels"),
        Rule(
            "tensor_cores",
            "cuDNN would first transpose, pad and concatenate the maps",
            lambda p: not p.nhwc and min(p.operand[:2]) <= _NARROW,
        ),
    ],
    "narrow_fan": [
        Rule("direct", "the map's gradient is written once"),
        Rule("tensor_cores", "the map's gradient is written once"),
    ],
    "esp_block": [
        Rule(
            "tensor_cores",
            "the 1x1 and the pyramid share their passes over memory",
            lambda p: p.operand[0] <= _NARROW,
        )
    ],
    "esp_pyramid": [
        Rule("stock", "cuDNN multiplies less, or faster", _pyramid_suits_cudnn),
        Rule(
            "recompute",
            "separable arms are cheap to compute again, which saves a map",
            lambda p: not p.cuda and "separable" in p.traits and "norm" in p.traits,
        ),
        # Dilated tiles reach past the map, and the direct arms share one staged copy.
        Rule(
            "winograd",
            "it needs fewer multiplications",
            lambda p: _winograd_pays(p, p.channels, p.channels, extra_rows=16, staging=8),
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
        Rule(
            "fan_out",
            "each map's gradient is written once",
            lambda p: not p.cuda or (has_tensor_cores(p) and p.channels <= 4 * _NARROW),
        ),
        Rule("nchw", "each layer reads its inputs without concatenating them"),
    ],
    "image_pyramid": [
        Rule(
            "depthwise",
            "stock's pooling is not vectorised in NCHW",
            lambda p: not (p.cuda or p.half),
        )
    ],
    "resize_grids": [
        Rule("matmul", "stock spends its time on index arithmetic here", lambda p: not p.cuda)
    ],
    "grid_layers": [Rule("kernel", "one launch serves all grids")],
    "join_grids": [Rule("kernel", "one launch serves all grids")],
    "pyramid_max_pool": [
        Rule("kernel", "it reads the map once for all grids", lambda p: not _is_small_map(p))
    ],
}
