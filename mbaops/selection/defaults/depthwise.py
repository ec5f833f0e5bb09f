"""Rules for depthwise convolutions and CARAFE."""

from typing import Any

import torch

from mbaops.selection.defaults.dense import lacks_onednn
from mbaops.selection.defaults.rule import ONE_PASS, Rule, ceil_div
from mbaops.selection.problem import Problem


def _onednn_depthwise_pays(p: Problem) -> Any:
    """Small windows that barely overlap, on NHWC maps that fit the last-level cache."""
    hardware, (rows, columns), size = p.hardware, p.window, p.values * p.dtype.itemsize
    if p.training or p.traits or not p.nhwc or hardware.lanes < 8 or lacks_onednn(p):
        return False
    taps, strided = rows * columns, p.geometry.stride_w > 1
    if p.float32:
        faster = strided and 4 < taps <= 9 and p.channels >= 256 and size >= 4 * hardware.l2
    elif p.dtype == torch.bfloat16 and hardware.bfloat16_instructions and size >= hardware.l2 // 2:
        # oneDNN rounds to bfloat16 in one instruction, which matters in small windows.
        small_window = taps <= 9 if strided else taps <= 4 and p.channels > 8
        faster = small_window and (
            size >= 2 * hardware.l2 or (p.channels <= 8 if strided else taps > 1)
        )
    else:
        return False
    centred = p.geometry.padding == (rows // 2, columns // 2) and p.geometry.dilation == (1, 1)
    return faster and centred and p.out_pixels * p.channels * p.dtype.itemsize < hardware.l3


def _masked_pays(p: Problem, backward: bool = False) -> Any:
    # Threads share out whole planes. On long dilated rows, the nchw kernel needs fewer loads.
    lanes = p.hardware.lanes
    fits = p.batch * p.channels >= 32 and 8 * lanes <= p.area <= 1 << 18
    return fits and (
        backward or not p.float32 or p.geometry.dilation_w == 1 or p.size[1] < 4 * lanes
    )


def _transposing_pays(p: Problem, backward: bool = False) -> Any:
    """The nchw kernel needs rows that fill its vectors, and is at its best on small windows."""
    lanes, g, (height, width), (rows, columns) = p.hardware.lanes, p.geometry, p.out_size, p.window
    if backward and max(p.area, height * width) * 4 * lanes > p.hardware.l2 // 4:
        return False  # the backward pass holds whole planes in the cache
    if width < min(p.channels, lanes):
        return True
    if g.stride_w > 2:
        return 4 * p.channels >= lanes
    # Its tasks are a vector of planes each, which may be too few to share evenly.
    threads, tasks = p.hardware.threads, p.batch * ceil_div(p.channels, lanes)
    if threads > 2 and ceil_div(tasks, threads) * threads > 1.25 * tasks:
        return False
    taps, filled = rows * columns, p.channels / (ceil_div(p.channels, lanes) * lanes)
    if taps > 9 and not (rows in (5, 7) and g.stride_h == 1):
        return g.dilation_h <= 6 and (filled >= 0.75 if taps < 25 else filled > 0.5)
    if g.dilation_h > 2 or filled < 0.75:
        return False
    if not p.float32 and width < 4 * lanes:
        return True
    if taps <= 9:
        return backward and g.stride_w == 2
    # On maps that come from DRAM, the nchw kernel's single stream of loads is faster.
    traffic = (p.pixels + p.out_pixels) * p.channels * p.dtype.itemsize
    return g.dilation_h == 1 and (backward or traffic <= p.hardware.l3 * 7 // 16)


def _depthwise_rules(backward: bool) -> list[Rule]:
    return [
        Rule("tiled", "it reads each value from memory once"),
        Rule(
            "plain",
            "cuDNN has no tuned kernel for this dilation or dtype",
            lambda p: p.geometry.dilation != (1, 1) or p.dtype == torch.float64,
        ),
        Rule("nhwc", "channels fill the vectors", lambda p: p.channels > 1),
        Rule("masked", "it treats a plane as one long row", lambda p: _masked_pays(p, backward)),
        Rule(
            "transposed",
            "channels fill the vectors better than these rows do",
            lambda p: _transposing_pays(p, backward),
        ),
        Rule("nchw", "rows fill the vectors"),
    ]


RULES: dict[str, list[Rule]] = {
    "depthwise": [
        Rule(
            "stock",
            "oneDNN is faster on small windows of a map that fits the cache",
            _onednn_depthwise_pays,
        ),
        *_depthwise_rules(backward=False),
    ],
    "depthwise_backward": _depthwise_rules(backward=True),
    "carafe": [
        Rule(
            "stock",
            "the kernel's margins would dwarf this map",
            lambda p: not p.cuda and p.window[0] > max(15, 2 * min(p.size)),
        ),
        *ONE_PASS,
    ],
}
