"""The table of defaults: every rule that says which candidate is fastest.

For each op, the first row wins whose candidate can run the problem and whose condition holds. If
no row does, stock PyTorch runs. The CPU's thresholds were fitted on two cores of an AMD Zen 5,
with AVX-512 and with AVX2. Those for a GPU are estimates that no hardware has checked.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mbaops.selection.problem import Problem


class Rule(NamedTuple):
    candidate: str
    #: Why the candidate wins, as `explain` shows it.
    reason: str
    applies: Callable[[Problem], Any] = lambda p: True


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


# Matrix products


def is_wide_linear(in_features: int, out_features: int) -> bool:
    """Whether a linear layer is wide enough for `patch` to replace it."""
    return min(in_features, out_features) >= 32


def _gemm_pays(rows: int, columns: int, depth: int) -> Any:
    # Fewer rows do not repay packing the weight, unless it is so large that reading it dominates.
    # Fewer columns leave a vector mostly empty, and fewer multiplications do not repay the call.
    least_rows = 2 if columns * depth >= 1 << 19 else 12
    return rows >= least_rows and columns >= 8 and rows * columns * depth >= 1 << 20


def _pairing_pays(p: Problem, rows: int, columns: int, depth: int) -> Any:
    if not (p.hardware.spare_adders and p.hardware.name == "avx512" and columns > 0):
        return False
    # Scaling the operands and undoing it take these shares of the gain. A last tile that is only
    # one vector wide is slower than a plain one.
    per_column = 48 if _ceil_div(columns, p.hardware.lanes) % 2 else 24
    return 40 / rows + per_column / columns + 48 / min(depth, 512) < 1


_PAIRING = "it trades multiplications for additions, which this processor runs on other units"


def _matmul_pays(p: Problem) -> Any:
    rows, depth = p.shape
    return _gemm_pays(rows, p.out_channels, depth)


def _matmul_pairs(p: Problem) -> Any:
    rows, depth = p.shape
    # A transposed operand has to be copied first, which takes four times the columns to repay.
    columns = p.out_channels // 4 if "transposed" in p.traits else p.out_channels
    return _matmul_pays(p) and _pairing_pays(p, rows, columns, depth)


# Dense convolutions


def is_wide_conv(weight: Sequence[int], stride: Sequence[int]) -> Any:
    """Whether a dense convolution has channels enough to fill the vectors of the matrix kernels."""
    outs, ins, *window = weight
    if window == [1, 1]:
        return ins >= 32 and outs > 16
    return window == [3, 3] and tuple(stride) == (1, 1) and ins >= 16 and outs >= 16


def _is_wide(p: Problem) -> Any:
    return not p.cuda and is_wide_conv(p.operand, p.geometry.stride)


def _pointwise_gemm_pays(p: Problem) -> Any:
    wide = p.float32 and p.nhwc and _is_wide(p)
    return wide and _gemm_pays(p.out_pixels, p.operand[0], p.channels)


def _pointwise_pairs(p: Problem) -> Any:
    return _pointwise_gemm_pays(p) and _pairing_pays(p, p.out_pixels, p.operand[0], p.channels)


def _gemm_saves_calls(p: Problem) -> Any:
    """In inference, one kernel then replaces oneDNN's set-up, or the ops of the epilogue."""
    outs = p.operand[0]
    if p.training or outs < 8 or not (p.nhwc or p.area == 1):
        return False
    full = min(outs, p.channels) >= 16 and p.out_pixels >= 4 and p.geometry.stride == (1, 1)
    return (full and "epilogue" in p.traits) or p.out_pixels * outs * p.channels < 1 << 20


def _is_tiny_pointwise(p: Problem) -> Any:
    if p.half:
        return _is_wide(p) and p.out_pixels <= 64 and (p.nhwc or p.area == 1)
    return _is_wide(p) and p.float32 and p.batch > 1 and p.area == 1


def _im2col_pays(p: Problem) -> Any:
    outs, pixels = p.operand[0], p.out_pixels
    return pixels <= 32 and outs * p.channels >= 256**2 and _gemm_pays(pixels, outs, 9 * p.channels)


def _winograd_pays(p: Problem, backward: bool = False) -> Any:
    """Compares the multiplications for each pair of an input and an output channel."""
    if not _is_wide(p):
        return False
    tiles = taps = p.batch
    for size, padding, dilation in zip(
        p.out_size, p.geometry.padding, p.geometry.dilation, strict=True
    ):
        # A dilated convolution is an ordinary one on each of these interleaved sub-images.
        phases = min(dilation, size)
        short, longer = size // phases, size % phases
        apart = longer * (short // 4 + 1) + (phases - longer) * _ceil_div(short, 4)
        tiles *= min(apart, (size + phases + 2) // 4) if padding == dilation else apart
        # Stock's forward pass skips the taps that fall in the padding. Its backward pass does not,
        # and is slower again where it is dilated.
        taps *= (4 if dilation > 1 else 3) * size if backward else 3 * size - 2 * min(padding, size)
    outs, ins = p.operand[0], p.channels
    # A tile takes 36 products, and the transforms of its inputs and its outputs.
    each_tile = 36 * (1.1 + 16 / outs + 32 / ins)
    # Transforming the filter costs this much more than stock's reordering of it and its set-up.
    each_filter = (100 if p.weight_nhwc else 200) - 4e6 / (ins * outs)
    return tiles * each_tile + each_filter < taps


def _per_tap_pays(p: Problem) -> Any:
    long_rows = min(p.geometry.padding) > 1 and p.out_size[1] >= 24
    return p.weight_nhwc and long_rows and p.channels >= 128 and 16 <= p.operand[0] <= 64


def _lacks_onednn(p: Problem) -> bool:
    return p.dtype not in p.hardware.onednn_types


def _rounding_dominates(p: Problem) -> Any:
    outs, ins, rows, columns = p.operand
    # A 3x3 on many tiny images suits none of our kernels, so there the limit stays low.
    limit = 128 if p.training and (min(p.size) >= 4 or columns == 1) else 24
    return (
        "float32_weight" in p.traits
        and outs * ins * rows * columns >= 1 << 19
        and p.pixels <= limit
    )


def _multiplies_under(p: Problem, limit: float) -> Any:
    """This holds only under autocast, where the weight is still in float32."""
    outs, ins, rows, columns = p.operand
    return "float32_weight" in p.traits and p.pixels * outs * ins * rows * columns <= int(limit)


_UPCAST = [
    Rule("upcast", "oneDNN lacks this half type on this processor", _lacks_onednn),
    Rule("upcast", "on few pixels, rounding the weight outlasts the product", _rounding_dominates),
]
_SETUP = "the layer takes less time in float32 than oneDNN takes to set it up"
_SMALL_DENSE = [
    Rule("centre_tap", "the other eight taps read only padding", _is_wide),
    Rule("im2col", "few pixels and many channels, so reading the weight dominates", _im2col_pays),
    Rule("matmul", "setting up oneDNN's convolution outlasts the product", _is_tiny_pointwise),
]


# Depthwise convolutions


def _onednn_depthwise_pays(p: Problem) -> Any:
    """Small windows that barely overlap, on NHWC maps that fit the last-level cache."""
    hardware, (rows, columns), size = p.hardware, p.window, p.values * p.dtype.itemsize
    if p.training or p.traits or not p.nhwc or hardware.lanes < 8 or _lacks_onednn(p):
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
    taps, filled = rows * columns, p.channels / (_ceil_div(p.channels, lanes) * lanes)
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


# The ESPNets' layers


def _narrow_winograd_pays(p: Problem) -> Any:
    """Compares the multiply-adds for four rows."""
    (outs, ins, *_), width, lanes = p.operand, p.size[1], p.hardware.lanes
    # A channel's transform costs about 220 of them, and staging one of its vectors about 16.
    winograd = _ceil_div(width, 4 * lanes) * (36 * ins * outs + 220 * (ins + outs))
    return winograd < _ceil_div(width, lanes) * 4 * (9 * ins * outs + 16 * (ins + outs))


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
        n / (_ceil_div(n, lanes) * lanes) for n in (_ceil_div(p.size[1], stride), p.out_channels)
    ]
    if p.training or not p.nhwc:
        return ours < 0.5 * stock
    return ours < (1.25 if p.half and p.hardware.bfloat16_instructions else 1) * stock


def _is_small_map(p: Problem) -> Any:
    """An NHWC map counts as small for longer, since it also saves two changes of layout."""
    return not p.cuda and p.area < (5000 if p.nhwc else 600)


# Other ops


def _stock_norm_pays(p: Problem) -> Any:
    small = p.pixels * p.out_channels < 1 << 15
    return not p.cuda and small and not (p.training and "norm" in p.traits)


def _has_narrow_branches(p: Problem) -> Any:
    narrow = p.nhwc and p.out_channels <= 16 * p.operand[0]
    return not p.cuda and narrow and p.pixels * p.out_channels >= 1 << 17


def _trunk_prefers_nhwc(p: Problem) -> Any:
    # Where stock runs the convolutions, it copies their weights to NHWC at each call.
    on_stock = not (p.cuda or p.float32 or (p.half and _lacks_onednn(p)))
    return not on_stock or p.pixels >= (400 if p.training else 200) ** 2


_ONE_PASS = [Rule("kernel", "it replaces several passes over memory with one")]

DEFAULTS: dict[str, list[Rule]] = {
    "matmul": [
        Rule("gemm_paired", _PAIRING, _matmul_pairs),
        Rule("gemm", "the product is large enough to repay packing", _matmul_pays),
    ],
    "dense_conv_precision": [*_UPCAST, Rule("upcast", _SETUP, lambda p: _multiplies_under(p, 4e6))],
    "dense_conv": [
        *_SMALL_DENSE,
        Rule("gemm_paired", _PAIRING, _pointwise_pairs),
        Rule("gemm", "a 1x1 on an NHWC map is a matrix product", _pointwise_gemm_pays),
        Rule("gemm", "one call does the work of several", _gemm_saves_calls),
        Rule("winograd", "it needs fewer multiplications", _winograd_pays),
        Rule("per_tap", "most taps fall in the padding, and it skips those", _per_tap_pays),
    ],
    "dense_conv_backward": [
        *_SMALL_DENSE,
        Rule("matmul", "a 1x1 on an NHWC map is a matrix product", _pointwise_gemm_pays),
        Rule("winograd", "it needs fewer multiplications", lambda p: _winograd_pays(p, True)),
        Rule("stock", "no rule favours a kernel here"),
        Rule("matmul", "oneDNN corrupts memory on a strided 1x1 of so few channels"),
    ],
    "depthwise": [
        Rule(
            "stock",
            "oneDNN is faster on small windows of a map that fits the cache",
            _onednn_depthwise_pays,
        ),
        *_depthwise_rules(backward=False),
    ],
    "depthwise_backward": _depthwise_rules(backward=True),
    "mrb_precision": [*_UPCAST, Rule("upcast", _SETUP, lambda p: _multiplies_under(p, 12e6))],
    "mrb": [
        Rule(
            "fused_paired",
            _PAIRING,
            lambda p: _pairing_pays(p, p.pixels, p.out_channels, p.channels),
        ),
        Rule(
            "fused",
            "the hidden map stays in the cache",
            # On a GPU one block walks the whole hidden width, so a wide one needs many pixels.
            lambda p: not p.cuda or p.operand[0] <= 256 or p.pixels >= 16 * p.operand[0],
        ),
        Rule("conv", "cuDNN may use TF32, which cuBLAS may not", lambda p: p.cuda and p.float32),
        Rule("conv", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "the product adds the bias as it writes"),
    ],
    "mrb_backward": [
        Rule("stock", "cuDNN may use TF32, which cuBLAS may not", lambda p: p.cuda and p.float32),
        Rule("stock", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "a 1x1 on an NHWC map is a matrix product"),
    ],
    "mrb_hidden": _ONE_PASS,
    "inverted_residual": [
        Rule("mrb", "the block is exactly what mrb computes", lambda p: "hardswish" in p.traits),
        Rule(
            "nhwc",
            "the wide middle is faster in NHWC, and the narrow ends are cheap to transpose",
            lambda p: not p.cuda and not p.nhwc and p.operand[0] > max(p.channels, p.out_channels),
        ),
    ],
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
        *_ONE_PASS,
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
    "aspp": [
        Rule(
            "sum",
            "it never builds the concatenation",
            lambda p: p.cuda or p.pixels > (2048 if p.half else 64),
        )
    ],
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
    "mpfa": [Rule("joined", "five 1x1 convolutions read the wide map once")],
    "trunk": [Rule("nhwc", "the trunk's convolutions are faster in NHWC", _trunk_prefers_nhwc)],
    "norm_act": [
        Rule("stock", "stock finishes a map this small sooner than we start", _stock_norm_pays),
        Rule("stock", "torch.cat has a free backward pass", lambda p: p.training and not p.traits),
        *_ONE_PASS,
    ],
    "change_layout": [Rule("kernel", "it transposes in registers", lambda p: p.values >= 1 << 15)],
    "resize": [Rule("kernel", "channels fill the vectors", lambda p: p.channels >= 8)],
    "resize_grids": [Rule("matmul", "stock spends its time on index arithmetic here")],
    "pyramid_max_pool": [
        Rule("kernel", "it reads the map once for all grids", lambda p: not _is_small_map(p))
    ],
    "pyramid_avg_pool": [Rule("kernel", "it reads the map once for all windows")],
    "carafe": [
        Rule(
            "stock",
            "the kernel's margins would dwarf this map",
            lambda p: not p.cuda and p.window[0] > max(15, 2 * min(p.size)),
        ),
        *_ONE_PASS,
    ],
    "attention": [Rule("kernel", "it runs on our matrix product")],
    "cap_concat": [
        Rule("stock", "the branches are too narrow to fill a vector", _has_narrow_branches),
        *_ONE_PASS,
    ],
    "omrb_paths": _ONE_PASS,
    "upsample_cross_entropy": _ONE_PASS,
    "upsample_argmax": _ONE_PASS,
}
