"""Depthwise convolution: any kernel size, stride, padding and dilation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.checks import check_map, check_operand, check_pair
from mbaops.ops.convolution import Convolution, Gradients, fake_forward
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import is_nhwc
from mbaops.ops.prepared import Prepared
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection.choice import Candidate, call_key, remembered_calls
from mbaops.selection.problem import Problem

_OP = "depthwise_conv2d"


def _fake_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Any,
    nhwc: bool,
    want_x: bool,
    want_parameters: bool,
) -> Gradients:
    return (
        dispatch.new_map(x, x.shape, nhwc, want_x),
        dispatch.new_map(weight, weight.shape, False, want_parameters),
        dispatch.new_map(weight, weight.shape[:1], False, want_parameters),
    )


def _forward_kernel(name: str) -> Candidate:
    kernel = dispatch.define(
        f"depthwise_{name}_forward(Tensor x, Tensor filter, int[] geometry, bool nhwc, {EPILOGUE})"
        " -> Tensor",
        lambda x, weight, geometry, nhwc, *_: fake_forward(x, weight, geometry, nhwc),
        lambda x, weight, *_, out_shape: 2 * math.prod((*out_shape, *weight[2:])),
    )

    def run(x: Tensor, weight: Tensor, geometry: Any, epilogue: Epilogue, *_: Any) -> Tensor:
        return kernel(x, weight, geometry, is_nhwc(x), *epilogue.kernel_arguments())

    return Candidate(run, f"depthwise_{name}_forward", _VARIANTS[name])


def _backward_kernel(name: str) -> Candidate:
    kernel = dispatch.define(
        f"depthwise_{name}_backward(Tensor grad, Tensor x, Tensor filter, int[] geometry,"
        " bool nhwc, bool want_x, bool want_parameters) -> (Tensor, Tensor, Tensor)",
        _fake_backward,
        lambda grad, x, weight, geometry, nhwc, *wanted, out_shape: (
            2 * math.prod((*grad, *weight[2:])) * sum(wanted)
        ),
    )

    def run(grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Any) -> Gradients:
        want_x, want_weight, want_bias = wanted
        return kernel(grad, x, weight, geometry, is_nhwc(x), want_x, want_weight or want_bias)

    return Candidate(run, f"depthwise_{name}_backward", _VARIANTS[name])


def _is_in(p: Problem, nhwc: bool) -> bool:
    """With one channel or one pixel, the two layouts are the same memory."""
    return p.nhwc == nhwc or p.channels == 1 or (p.area == 1 and p.out_size == (1, 1))


def _keeps_size(p: Problem, window: int) -> bool:
    g, reach = p.geometry, window // 2
    padding = reach * g.dilation_h, reach * g.dilation_w
    return p.window == (window, window) and g.stride == (1, 1) and g.padding == padding


def _has_cuda_tiles(p: Problem) -> bool:
    """The conditions of ``suits_tiles`` in csrc/cuda/depthwise/depthwise.cu."""
    g, (window, columns) = p.geometry, p.window
    if g.stride == (1, 1):
        tiled = window in (3, 5, 7) and window // 2 * g.dilation_w <= 256
    else:
        tiled = window in (3, 5) and g.stride == (2, 2) and g.dilation == (1, 1)
    if not tiled or columns != window:
        return False
    height, width = p.size[0] + 2 * (g.padding[0] + window), p.size[1] + 2 * (g.padding[1] + window)
    rows_and_planes_fit = p.batch * height <= 2**28 and p.batch * p.channels <= 2**28
    return rows_and_planes_fit and height * width <= 2**28 and p.channels * height * width < 2**31


#: What each C++ variant can compute. The first four are the CPU's, and the last two are CUDA's.
_VARIANTS: dict[str, Callable[[Problem], bool]] = {
    "nhwc": lambda p: _is_in(p, True),
    "nchw": lambda p: _is_in(p, False),
    "transposed": lambda p: _is_in(p, False) and p.dtype != torch.float64,
    "masked": lambda p: (
        _is_in(p, False) and p.dtype != torch.float64 and _keeps_size(p, 3) and p.area <= 2**24
    ),
    "tiled": lambda p: p.dtype != torch.float64 and _has_cuda_tiles(p),
    "plain": lambda p: True,
}
_CONVOLUTION = Convolution(
    "depthwise",
    {name: _forward_kernel(name) for name in _VARIANTS},
    {name: _backward_kernel(name) for name in _VARIANTS},
    uncast=("tiled", "plain"),
)


def run(
    x: Tensor,
    weight: Tensor,
    geometry: ConvGeometry,
    epilogue: Epilogue,
    prepared: Prepared | None = None,
) -> Tensor:
    """The convolution and its epilogue, without checks."""
    return _CONVOLUTION(dispatch.autocast(x)[0], weight, geometry, epilogue, None, prepared)


def _pad_by_name(
    x: Tensor, weight: Tensor, name: str, stride: Any, dilation: Any
) -> tuple[Tensor, tuple[int, int]]:
    if name == "valid":
        return x, (0, 0)
    if name != "same":
        raise ValueError(f"{_OP}: padding must be 'same', 'valid' or integers, got {name!r}")
    if stride != (1, 1):
        raise ValueError(f"{_OP}: padding 'same' needs stride 1, got {stride}")
    rows, cols = dilation[0] * (weight.shape[2] - 1), dilation[1] * (weight.shape[3] - 1)
    if rows % 2 or cols % 2:
        x = F.pad(x, (0, cols % 2, 0, rows % 2))
    return x, (rows // 2, cols // 2)


def _call_key(x: Any, weight: Any, bias: Any, *settings: Any) -> tuple[Any, ...] | None:
    """All that the checks and the choice depend on, or None for a call that is not remembered."""
    try:
        if not ((key := call_key(x)) and {*map(type, settings)} <= {int, tuple}):
            return None
        of_bias = bias is None or (bias.shape, bias.dtype, bias.device)
        training = dispatch.needs_grad(x, weight, bias)
        return _OP, key, weight.shape, weight.dtype, weight.device, of_bias, settings, training
    except (AttributeError, RuntimeError):
        return None  # something is no dense tensor, which the checks will say


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """``F.conv2d(x, weight, bias, stride, padding, dilation, groups=C)``.

    Args:
        x: (N, C, H, W) or (C, H, W). The output keeps its memory format.
        weight: (C, 1, kH, kW).
        bias: (C,).
        stride: one integer, or one each for height and width.
        padding: likewise, or ``"same"`` or ``"valid"``.
        dilation: likewise.
    """
    x, weight, bias = dispatch.autocast(x, weight, bias)
    # On a small map, the checks and the choice would take longer than the kernel.
    key = _call_key(x, weight, bias, stride, padding, dilation)
    if key and (passes := remembered_calls.get(key)):
        return passes.run(x, weight, bias)

    if isinstance(x, Tensor) and x.dim() == 3:
        return depthwise_conv2d(x[None], weight, bias, stride, padding, dilation)[0]
    check_map(_OP, "x", x)
    channels = x.shape[1]
    check_operand(_OP, "weight", weight, (channels, 1, "kH", "kW"), x)
    if bias is not None:
        check_operand(_OP, "bias", bias, (channels,), x)
    if weight.numel() == 0:
        raise ValueError(f"{_OP}: weight must not be empty, got shape {tuple(weight.shape)}")
    stride, dilation = (
        check_pair(_OP, "stride", stride, 1),
        check_pair(_OP, "dilation", dilation, 1),
    )
    if isinstance(padding, str):
        x, padding = _pad_by_name(x, weight, padding, stride, dilation)
    geometry = ConvGeometry(*stride, *check_pair(_OP, "padding", padding, 0), *dilation)
    if min(geometry.output_size(x.shape, weight.shape)) < 1:
        raise ValueError(
            f"{_OP}: x, {tuple(x.shape[2:])} with padding {geometry.padding}, must be at least as "
            f"large as the kernel, {tuple(weight.shape[2:])} with dilation {dilation}"
        )
    passes = _CONVOLUTION.passes(x, weight, geometry, dispatch.needs_grad(x, weight, bias))
    if key:
        remembered_calls[key] = passes
    return passes.run(x, weight, bias)
