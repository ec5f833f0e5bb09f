"""Rules for the MRB, the OMRB and other inverted residual blocks."""

from collections.abc import Sequence
from typing import Any

import torch

from mbaops.selection.defaults.dense import PAIRING, SETUP, UPCAST, multiplies_under, pairing_pays
from mbaops.selection.defaults.rule import ONE_PASS, Rule
from mbaops.selection.problem import Problem

_TF32 = "cuDNN may use TF32, which cuBLAS may not"


def is_float32_image(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a mobile network with this input repays transposing the input and the output."""
    return dtype == torch.float32 and 1 < shape[1] <= 4


def _has_pixels_for(p: Problem, each: int) -> Any:
    """Whether each thread gets this many pixels. A few threads split the channels instead."""
    return p.hardware.threads <= 8 or p.pixels >= each * p.hardware.threads


def _pairs(p: Problem) -> Any:
    # Each tile scales the weights anew.
    return _has_pixels_for(p, 256) and pairing_pays(p, p.pixels, p.out_channels, p.channels)


def _tiles_pay(p: Problem) -> Any:
    """Dilation widens a tile's halo. Above 4, the rows that a filter spans leave the cache."""
    dilation = max(p.geometry.dilation)
    return dilation == 1 or (dilation <= 4 and _has_pixels_for(p, 128 * dilation**2))


RULES: dict[str, list[Rule]] = {
    "mrb_precision": [*UPCAST, Rule("upcast", SETUP, lambda p: multiplies_under(p, 12e6))],
    "mrb": [
        Rule("fused_paired", PAIRING, _pairs),
        # Small tiles would expand their halos, and add up partial outputs, again and again.
        Rule("fused", "the hidden map stays in the cache", lambda p: _has_pixels_for(p, 128)),
        Rule("tensor_cores", "the hidden map stays in shared memory"),
        Rule(
            "expand_then_fused",
            "the hidden map moves twice instead of four times",
            # The kernel always multiplies for 256 output channels.
            lambda p: p.out_channels > 128,
        ),
        Rule("conv", _TF32, lambda p: p.cuda and p.float32),
        Rule("conv", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "the product adds the bias as it writes"),
    ],
    "inverted_residual": [
        Rule("mrb", "the block is exactly what mrb computes"),
        Rule("tiles_paired", PAIRING, lambda p: _tiles_pay(p) and _pairs(p)),
        Rule("tiles", "the hidden maps stay in the cache", _tiles_pay),
        Rule(
            "nhwc",
            "the wide middle is faster in NHWC, and the narrow ends are cheap to transpose",
            lambda p: not p.cuda and not p.nhwc and p.operand[0] > max(p.channels, p.out_channels),
        ),
    ],
    "mrb_backward": [
        Rule("stock", _TF32, lambda p: p.cuda and p.float32),
        Rule("stock", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "a 1x1 on an NHWC map is a matrix product"),
    ],
    "mrb_hidden": ONE_PASS,
    "omrb": [
        Rule("tensor_cores", "both norms and the hidden map stay on the chip"),
        Rule(
            "matmul",
            "before sm_80 only cuBLAS has tensor cores",
            lambda p: p.half and p.hardware.architecture < 80,
        ),
        Rule("parts", "both norms take one pass, and the MRB's last product adds the two paths"),
    ],
    "omrb_paths": ONE_PASS,
}
