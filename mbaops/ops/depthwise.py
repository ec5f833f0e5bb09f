"""Depthwise convolution: any kernel size, stride, padding and dilation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops import native, reference
from mbaops.ops import dispatch
from mbaops.ops.checks import check_map, check_operand, check_pair
from mbaops.reference.activation import NONE, activate

_OP = "depthwise_conv2d"

# The types in which oneDNN has a depthwise kernel with instructions of this processor's own.
_ONEDNN_TYPES: tuple[torch.dtype, ...] = ()
if torch.backends.mkldnn.is_available() and native.instruction_set in ("avx512", "avx2"):
    _ONEDNN_TYPES = (torch.float32, *[torch.bfloat16] * torch.cpu._is_avx512_bf16_supported())

#: Stride, padding and dilation, each for height and then width.
Geometry = Sequence[int]


def _output_size(x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[int, int]:
    sh, sw, ph, pw, dh, dw = geometry
    (_, _, h, w), (_, _, kh, kw) = x.shape, weight.shape
    return (h + 2 * ph - dh * (kh - 1) - 1) // sh + 1, (w + 2 * pw - dw * (kw - 1) - 1) // sw + 1


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, channels_last: bool, activation: int
) -> Tensor:
    return dispatch.new_map(x, (*x.shape[:2], *_output_size(x, weight, geometry)), channels_last)


def _fake_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    channels_last: bool,
    want_x: bool,
    want_parameters: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        dispatch.new_map(x, x.shape, channels_last, want_x),
        dispatch.new_map(x, weight.shape, False, want_parameters),
        dispatch.new_map(x, weight.shape[:1], False, want_parameters),
    )


_forward = dispatch.define(
    "depthwise_forward(Tensor x, Tensor weight, Tensor? bias, int[] geometry, bool channels_last,"
    " int activation) -> Tensor",
    _fake_forward,
    lambda x, weight, *_, out_shape: 2 * math.prod((*out_shape, *weight[2:])),
)
_backward = dispatch.define(
    "depthwise_backward(Tensor grad, Tensor x, Tensor weight, int[] geometry, bool channels_last,"
    " bool want_x, bool want_parameters) -> (Tensor, Tensor, Tensor)",
    _fake_backward,
    lambda grad, x, weight, *rest, out_shape: 2 * math.prod((*grad, *weight[2:])) * sum(rest[-2:]),
)


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return reference.depthwise_conv2d(x, weight, bias, geometry[:2], geometry[2:4], geometry[4:])


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.geometry, ctx.channels_last = geometry, dispatch.is_channels_last(x)
        return _forward(x, weight, bias, geometry, ctx.channels_last, NONE)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = dispatch.reference_gradients(
                lambda x, weight, bias: _reference(x, weight, bias, ctx.geometry), saved, grad
            )
            return *grads, None
        want_x, want_weight, want_bias = ctx.needs_input_grad[:3]
        grad_x, grad_weight, grad_bias = _backward(
            grad, x, weight, ctx.geometry, ctx.channels_last, want_x, want_weight or want_bias
        )
        return (
            grad_x if want_x else None,
            grad_weight if want_weight else None,
            grad_bias if want_bias else None,
            None,
        )


def _cudnn_wins(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """cuDNN has tuned kernels for the undilated windows that ours serve with a plain one."""
    if not x.is_cuda or x.dtype == torch.float64 or geometry[4:] != (1, 1):
        return False
    window = tuple(weight.shape[2:])
    if geometry[:2] == (2, 2):
        return window not in ((3, 3), (5, 5))
    return window not in ((3, 3), (5, 5), (7, 7)) or geometry[:4] != (1, 1, *[window[0] // 2] * 2)


def _onednn_wins(x: Tensor, weight: Tensor, geometry: Geometry, output_area: int) -> bool:
    """Inference with small windows that barely overlap, on channels-last maps in the shared cache.

    Both kernels then wait for that cache, and oneDNN keeps more loads in flight. On outputs of
    32 MiB or more, stock loses that again to page faults.
    """
    if torch.compiler.is_compiling() or x.nbytes < 1 << 19 or x.dtype not in _ONEDNN_TYPES:
        return False
    (batch, channels, _, _), (_, _, rows, cols) = x.shape, weight.shape
    taps, strided = rows * cols, geometry[1] > 1
    if x.dtype == torch.float32:
        loses = strided and 4 < taps <= 9 and channels >= 256 and x.nbytes >= 4 << 20
    else:
        # oneDNN also rounds to bfloat16 in one instruction, which tells where a vector does little.
        loses = taps <= 9 if strided else taps <= 4 and channels > 8
        loses &= x.nbytes >= 2 << 20 or (channels <= 8 if strided else taps > 1)
    return (
        loses
        and x.is_cpu
        and channels > 1
        and x.is_contiguous(memory_format=torch.channels_last)
        and geometry[2:] == (rows // 2, cols // 2, 1, 1)
        and batch * channels * output_area * x.itemsize < 32 << 20
        and bool(torch.backends.mkldnn.enabled)
    )


def _pad_by_name(
    x: Tensor, weight: Tensor, name: str, stride: tuple[int, int], dilation: tuple[int, int]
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


def depthwise_activated(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    activation: int,
) -> Tensor:
    """``depthwise_conv2d`` and then an activation other than PReLU: one pass in inference."""
    if isinstance(x, Tensor) and x.dim() == 3:
        return depthwise_activated(x[None], weight, bias, stride, padding, dilation, activation)[0]
    x, weight, bias = dispatch.autocast(x, weight, bias)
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
    geometry = (*stride, *check_pair(_OP, "padding", padding, 0), *dilation)
    height, width = _output_size(x, weight, geometry)
    if height < 1 or width < 1:
        raise ValueError(
            f"{_OP}: x, {tuple(x.shape[2:])} with padding {geometry[2:4]}, must be at least as "
            f"large as the kernel, {tuple(weight.shape[2:])} with dilation {dilation}"
        )

    if not dispatch.runs_native("depthwise_forward", x) or _cudnn_wins(x, weight, geometry):
        return activate(_reference(x, weight, bias, geometry), activation)
    if dispatch.needs_grad(x, weight, bias):
        return activate(_Depthwise.apply(x, weight, bias, geometry), activation)
    if activation == NONE and _onednn_wins(x, weight, geometry, height * width):
        return _reference(x, weight, bias, geometry)
    return _forward(x, weight, bias, geometry, dispatch.is_channels_last(x), activation)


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
    return depthwise_activated(x, weight, bias, stride, padding, dilation, NONE)
