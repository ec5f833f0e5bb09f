"""Dense convolution by the fastest of a matrix product, Winograd's algorithm and stock PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.channels_last import as_map, in_layout_of, pixel_rows, to_channels_last
from mbaops.ops.checks import check_map, check_operand, check_pair
from mbaops.ops.linear import gemm_wins, linear, matmul
from mbaops.ops.unfolded_conv import unfolded_conv
from mbaops.ops.widening import compute_dtype, widened, widening_wins
from mbaops.reference.dense_conv import dense_conv2d as reference_conv2d

_OP = "dense_conv2d"

#: Padding and dilation, each for height and then width.
Geometry = Sequence[int]


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Any, residual: Any, geometry: Geometry, *_: bool
) -> Tensor:
    size = (x.shape[2 + i] + 2 * (geometry[i] - geometry[2 + i]) for i in range(2))
    return dispatch.new_map(x, (x.shape[0], weight.shape[0], *size), True)


# Operations are counted as a direct convolution's, so that counts compare with other models'.
_forward, _direct = (
    dispatch.define(
        f"{name}(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] geometry,"
        " bool flip, bool relu) -> Tensor",
        _fake_forward,
        lambda x, *_, out_shape: 18 * x[1] * math.prod(out_shape),
    )
    for name in ("winograd_forward", "direct_conv_forward")
)
_weight_gradient = dispatch.define(
    "winograd_weight_gradient(Tensor grad, Tensor x, int[] geometry, bool channels_last) -> Tensor",
    lambda grad, x, _, last: dispatch.new_map(x, (grad.shape[1], x.shape[1], 3, 3), last),
    lambda grad, x, *_, out_shape: 18 * x[1] * math.prod(grad),
)


class _Conv3x3(torch.autograd.Function):
    """The backward pass is Winograd's, whichever kernel ran forward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, direct: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.geometry = geometry
        return (_direct if direct else _forward)(x, weight, bias, None, geometry, False, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = saved = ctx.saved_tensors
        ph, pw, dh, dw = geometry = ctx.geometry
        if torch.is_grad_enabled():
            grads = dispatch.reference_gradients(
                lambda x, weight, bias: reference_conv2d(x, weight, bias, 1, (ph, pw), (dh, dw)),
                saved,
                grad,
            )
            return *grads, None, None
        want_x, want_weight, want_bias = ctx.needs_input_grad[:3]
        grad = to_channels_last(grad)
        grad_x = grad_weight = None
        if want_x:
            reverse = (2 * dh - ph, 2 * dw - pw, dh, dw)
            grad_x = _forward(grad, weight.transpose(0, 1), None, None, reverse, True, False)
        if want_weight:
            grad_weight = _weight_gradient(grad, x, geometry, dispatch.is_channels_last(weight))
        return grad_x, grad_weight, pixel_rows(grad).sum(0) if want_bias else None, None, None


def may_beat_stock(weight_shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether a convolution with this weight and stride takes our kernels for any input."""
    outs, ins, *kernel = weight_shape
    if kernel == [1, 1]:
        return ins >= 32 and outs > 16
    return kernel == [3, 3] and tuple(stride) == (1, 1) and ins >= 16 and outs >= 16


def product_wins(x: Tensor, pixels: int, outs: int, converted: bool = False) -> bool:
    """Whether a 1x1 convolution of ``x`` that gives so many pixels should be a matrix product.

    With ``converted``, the caller will make ``x`` channels-last.
    """
    batch, ins, height, width = x.shape
    dtype, single = compute_dtype(x), height * width == 1
    interleaved = converted or dispatch.is_channels_last(x)
    # In the first two cases stock takes oneDNN's convolution, whose set-up outlasts the product.
    if dtype.itemsize == 2:
        return pixels <= 64 and (interleaved or single)
    if batch > 1 and single:
        return dtype == torch.float32
    return interleaved and gemm_wins(x, pixels, outs, ins)


def _unfolding_wins(x: Tensor, weight: Tensor, size: Sequence[int]) -> bool:
    """On a few pixels of wide maps."""
    pixels, outs, ins = x.shape[0] * size[0] * size[1], *weight.shape[:2]
    return pixels <= 32 and ins * outs >= 256 * 256 and gemm_wins(x, pixels, outs, 9 * ins)


def _winograd_wins(
    x: Tensor, weight: Tensor, size: Sequence[int], geometry: Geometry, training: bool
) -> bool:
    """Compares measured costs, in multiplies for each pair of an input and an output channel."""
    if x.dtype != torch.float32 or not dispatch.runs_native("winograd_forward", x):
        return False
    tiles = taps = x.shape[0]
    for out, padding, dilation in zip(size, geometry[:2], geometry[2:], strict=True):
        phases = min(dilation, out)
        short, longer = out // phases, out % phases
        apart = longer * (short // 4 + 1) + (phases - longer) * ((short + 3) // 4)
        tiles *= min(apart, (out + phases + 2) // 4) if padding == dilation else apart
        # Stock's forward pass skips the taps that fall in the padding. Its backward pass does not,
        # and is slower again where it is dilated.
        if training:
            taps *= 4 * out if dilation > 1 else 3 * out
        else:
            taps *= 3 * out - 2 * min(padding, out)
    outs, ins = weight.shape[:2]
    # A tile takes 36 products, and the transforms of its inputs and its outputs.
    each_tile = 36 * (1.1 + 16 / outs + 32 / ins)
    # What transforming the filter costs beyond stock's reordering of it, and stock's set-up.
    each_filter = (100 if dispatch.is_channels_last(weight) else 200) - 4e6 / (ins * outs)
    return tiles * each_tile + each_filter < taps


def _direct_wins(x: Tensor, weight: Tensor, size: Sequence[int], padding: Sequence[int]) -> bool:
    """Whether products over the taps outside the padding beat stock: on long rows, few outputs."""
    outs, ins = weight.shape[:2]
    return (
        x.dtype == torch.float32
        and dispatch.runs_native("direct_conv_forward", x)
        and dispatch.is_channels_last(weight)
        and min(padding) > 1
        and size[1] >= 24
        and ins >= 128
        and outs <= 64
    )


def dense_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """``relu(F.conv2d(x, weight, bias, stride, padding, dilation) + residual)``.

    In fp32 on the CPU, a 1x1 kernel on a channels-last map runs as a matrix product, and a 3x3
    kernel of stride 1 by Winograd's F(4x4, 3x3) where that takes less work. There a NaN or an
    infinity makes all of the 4x4 outputs in each tile that reads it non-finite. A widely
    dilated one with few outputs runs as a product for each tap, and one on a few pixels as a single
    product. Half types are computed in fp32 where that is faster. All else is stock.

    Args:
        x: (N, in, H, W) or (in, H, W). The output keeps its memory format.
        weight: (out, in, kH, kW); fastest in the channels-last format.
        bias: (out,).
        stride: one integer, or one each for height and width.
        padding: likewise.
        dilation: likewise.
        residual: a map of the output's shape, added to it.
        relu: whether a ReLU follows.
    """
    if isinstance(x, Tensor) and x.dim() == 3:
        residual = None if residual is None else residual[None]
        return dense_conv2d(x[None], weight, bias, stride, padding, dilation, residual, relu)[0]
    if widening_wins(x, weight, bias, residual):
        return widened(dense_conv2d, x, weight, bias, stride, padding, dilation, residual, relu)
    x, weight, bias, residual = dispatch.autocast(x, weight, bias, residual)
    check_map(_OP, "x", x)
    check_operand(_OP, "weight", weight, ("out", x.shape[1], "kH", "kW"), x)
    outs, _, kernel_size, _ = weight.shape
    if bias is not None:
        check_operand(_OP, "bias", bias, (outs,), x)
    stride = check_pair(_OP, "stride", stride, 1)
    padding = check_pair(_OP, "padding", padding, 0)
    dilation = check_pair(_OP, "dilation", dilation, 1)

    if dispatch.runs_native("gemm", x) and may_beat_stock(weight.shape, stride):
        reaches_no_neighbour = dilation[0] >= x.shape[2] and dilation[1] >= x.shape[3]
        if kernel_size == 3 and padding == dilation and reaches_no_neighbour:
            weight = weight[:, :, 1:2, 1:2].contiguous()
            kernel_size, padding, dilation = 1, (0, 0), (1, 1)
        size = [
            (x.shape[2 + i] + 2 * padding[i] - dilation[i] * (kernel_size - 1) - 1) // stride[i] + 1
            for i in range(2)
        ]
        training = dispatch.needs_grad(x, weight, bias, residual)
        fuses = not training and (
            residual is None
            or (residual.shape == (x.shape[0], outs, *size) and residual.dtype == x.dtype)
        )
        geometry = (*padding, *dilation)
        if kernel_size == 3 and min(size) > 0:
            if _unfolding_wins(x, weight, size):
                out = unfolded_conv(x, weight, bias, padding, dilation)
                return _finish(in_layout_of(x, out), residual, relu)
            winograd = _winograd_wins(x, weight, size, geometry, False)
            direct = not winograd and _direct_wins(x, weight, size, padding)
            if fuses and (winograd or direct):
                run = _direct if direct else _forward
                added = None if residual is None else to_channels_last(residual)
                out = run(to_channels_last(x), weight, bias, added, geometry, False, relu)
                return in_layout_of(x, out)
            if winograd or (training and _winograd_wins(x, weight, size, geometry, True)):
                out = _Conv3x3.apply(to_channels_last(x), weight, bias, geometry, direct)
                return _finish(in_layout_of(x, out), residual, relu)
        if (
            kernel_size == 1
            and padding == (0, 0)
            and product_wins(x, x.shape[0] * size[0] * size[1], outs)
        ):
            x = x if stride == (1, 1) else x[:, :, :: stride[0], :: stride[1]]
            if fuses:
                added = None if residual is None else pixel_rows(residual)
                return _like(x, matmul(pixel_rows(x), weight.flatten(1).T, bias, added, relu))
            return _finish(_like(x, linear(pixel_rows(x), weight.flatten(1), bias)), residual, relu)
    return reference_conv2d(x, weight, bias, stride, padding, dilation, residual, relu)


def _like(x: Tensor, rows: Tensor) -> Tensor:
    """Even a 1x1 map has a memory format, which the layers after it adopt."""
    planar = x.shape[2:] == (1, 1) and not dispatch.is_channels_last(x)
    return rows[:, :, None, None] if planar else as_map(rows, x)


def _finish(out: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    out = out if residual is None else out + residual
    return out.relu() if relu else out
