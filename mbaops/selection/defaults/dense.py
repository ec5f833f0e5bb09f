"""Rules for matrix products and dense convolutions."""

from collections.abc import Sequence
from typing import Any

from mbaops.selection.defaults.rule import Rule, ceil_div
from mbaops.selection.problem import Problem

# Matrix products


def is_wide_linear(in_features: int, out_features: int) -> bool:
    """Whether a linear layer is wide enough for `patch` to replace it."""
    return min(in_features, out_features) >= 32


def _gemm_pays(rows: int, columns: int, depth: int) -> Any:
    # Fewer rows do not repay packing the weight, unless it is so large that reading it dominates.
    # Fewer columns leave a vector mostly empty, and fewer multiplications do not repay the call.
    least_rows = 2 if columns * depth >= 1 << 19 else 12
    return rows >= least_rows and columns >= 8 and rows * columns * depth >= 1 << 20


def pairing_pays(p: Problem, rows: int, columns: int, depth: int) -> Any:
    if not (p.hardware.spare_adders and p.hardware.name == "avx512" and columns > 0):
        return False
    # Scaling the operands and undoing it take these shares of the gain. A last tile that is only
    # one vector wide is slower than a plain one.
    per_column = 48 if ceil_div(columns, p.hardware.lanes) % 2 else 24
    return 40 / rows + per_column / columns + 48 / min(depth, 512) < 1


PAIRING = "it trades multiplications for additions, which this processor runs on other units"


def _matmul_pays(p: Problem) -> Any:
    rows, depth = p.shape
    return _gemm_pays(rows, p.out_channels, depth)


def _is_packed(p: Problem) -> Any:
    return "frozen" in p.traits and is_wide_linear(p.channels, p.out_channels)


def _matmul_pairs(p: Problem) -> Any:
    rows, depth = p.shape
    # A transposed operand has to be copied first, which takes four times the columns to repay.
    columns = p.out_channels // 4 if "transposed" in p.traits else p.out_channels
    return _matmul_pays(p) and pairing_pays(p, rows, columns, depth)


# Dense convolutions


def is_wide_conv(weight: Sequence[int], stride: Sequence[int]) -> Any:
    """Whether a dense convolution has channels enough to fill the vectors of the matrix kernels."""
    outs, ins, *window = weight
    if window == [1, 1]:
        return ins >= 16 and outs >= 16
    return window == [3, 3] and tuple(stride) == (1, 1) and ins >= 16 and outs >= 16


def _is_stem(weight: Sequence[int]) -> Any:
    """Whether this is a 3x3 with as few inputs as an image has channels."""
    return tuple(weight[2:]) == (3, 3) and weight[1] <= 4 and weight[0] >= 8


def is_patched_conv(weight: Sequence[int], stride: Sequence[int]) -> Any:
    """Whether a kernel wins on this dense convolution at some size."""
    return _is_stem(weight) or is_wide_conv(weight, stride)


def _is_wide(p: Problem) -> Any:
    return not p.cuda and is_wide_conv(p.operand, p.geometry.stride)


def _pointwise_gemm_pays(p: Problem) -> Any:
    wide = p.float32 and p.nhwc and _is_wide(p)
    return wide and _gemm_pays(p.out_pixels, p.operand[0], p.channels)


def _pointwise_pairs(p: Problem) -> Any:
    return _pointwise_gemm_pays(p) and pairing_pays(p, p.out_pixels, p.operand[0], p.channels)


def _gemm_saves_calls(p: Problem) -> Any:
    """In inference, one kernel then replaces oneDNN's set-up, or the ops of the epilogue."""
    outs = p.operand[0]
    if p.training or outs < 8 or not (p.nhwc or p.area == 1):
        return False
    full = _is_wide(p) and p.geometry.stride == (1, 1)
    return full or p.out_pixels * outs * p.channels < 1 << 20


def _is_tiny_pointwise(p: Problem) -> Any:
    if p.half:
        return _is_wide(p) and p.out_pixels <= 64 and (p.nhwc or p.area == 1)
    return _is_wide(p) and p.float32 and p.batch > 1 and p.area == 1 and not _gemm_saves_calls(p)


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
        apart = longer * (short // 4 + 1) + (phases - longer) * ceil_div(short, 4)
        tiles *= min(apart, (size + phases + 2) // 4) if padding == dilation else apart
        # Stock's forward pass skips the taps that fall in the padding. Its backward pass does not,
        # and is slower again where it is dilated.
        taps *= (4 if dilation > 1 else 3) * size if backward else 3 * size - 2 * min(padding, size)
    outs, ins = p.operand[0], p.channels
    # A tile takes 36 products, and the transforms of its inputs and its outputs.
    each_tile = 36 * (1.1 + 16 / outs + 32 / ins)
    # Transforming the filter costs this much more than stock's reordering of it and its set-up.
    # For an NHWC map, stock first copies an NCHW filter to that layout.
    each_filter = (-200 if p.nhwc and not p.weight_nhwc else 100) - 4e6 / (ins * outs)
    return tiles * each_tile + each_filter < taps


def _per_tap_pays(p: Problem) -> Any:
    long_rows = min(p.geometry.padding) > 1 and p.out_size[1] >= 24
    return p.weight_nhwc and long_rows and p.channels >= 128 and 16 <= p.operand[0] <= 64


def lacks_onednn(p: Problem) -> bool:
    return p.dtype not in p.hardware.onednn_types


def _rounding_dominates(p: Problem) -> Any:
    outs, ins, rows, columns = p.operand
    # A 3x3 on many tiny images, which is also what a dilation makes of a small one, suits none of
    # our kernels. There the limit stays low.
    fills_tiles = min(p.size) >= 4 * max(p.geometry.dilation)
    limit = 128 if p.training and (fills_tiles or columns == 1) else 24
    return (
        "float32_weight" in p.traits
        and outs * ins * rows * columns >= 1 << 19
        and p.pixels <= limit
    )


def multiplies_under(p: Problem, limit: float) -> Any:
    """This holds only under autocast, where the weight is still in float32."""
    outs, ins, rows, columns = p.operand
    return "float32_weight" in p.traits and p.pixels * outs * ins * rows * columns <= int(limit)


UPCAST = [
    Rule("upcast", "oneDNN lacks this half type on this processor", lacks_onednn),
    Rule("upcast", "on few pixels, rounding the weight outlasts the product", _rounding_dominates),
]
SETUP = "the layer takes less time in float32 than oneDNN takes to set it up"
_SMALL_DENSE = [
    Rule("centre_tap", "the other eight taps read only padding", _is_wide),
    Rule("im2col", "few pixels and many channels, so reading the weight dominates", _im2col_pays),
    Rule("matmul", "setting up oneDNN's convolution outlasts the product", _is_tiny_pointwise),
]


RULES: dict[str, list[Rule]] = {
    "matmul": [
        Rule("gemm_paired", PAIRING, _matmul_pairs),
        Rule("gemm", "the product is large enough to repay packing", _matmul_pays),
        Rule("gemm", "the weight is packed already", _is_packed),
    ],
    "dense_conv_precision": [*UPCAST, Rule("upcast", SETUP, lambda p: multiplies_under(p, 4e6))],
    "dense_conv": [
        *_SMALL_DENSE,
        Rule("gemm_paired", PAIRING, _pointwise_pairs),
        Rule("gemm", "a 1x1 on an NHWC map is a matrix product", _pointwise_gemm_pays),
        Rule("gemm", "one call does the work of several", _gemm_saves_calls),
        Rule(
            "unfolded", "one product takes whole windows", lambda p: p.nhwc and _is_stem(p.operand)
        ),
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
}
