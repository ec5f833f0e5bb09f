"""Dense convolution as matrix products on NHWC maps, by several algorithms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.convolution import (
    Convolution,
    Gradients,
    Passes,
    Precision,
    fake_forward,
    in_float32,
)
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import as_map, in_layout_of, is_nhwc, pixel_rows, to_nhwc
from mbaops.ops.linear import matmul
from mbaops.ops.norm_act import finish
from mbaops.ops.prepared import Prepared, derived, packed
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.geometry import POINTWISE, ConvGeometry
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate
from mbaops.selection.problem import Problem

# Operations are counted as a direct convolution's, so that counts compare with other models'.
_KERNELS = {
    name: dispatch.define(
        f"conv_{name}(Tensor x, Tensor filter, Tensor? packed, int[] geometry, bool flip,"
        f" Tensor? residual, {EPILOGUE}) -> Tensor",
        lambda x, weight, _, geometry, *rest: fake_forward(x, weight, geometry, True),
        lambda x, weight, *_, out_shape: 2 * math.prod((*out_shape, *weight[1:])),
    )
    for name in ("gemm", "gemm_paired", "winograd", "per_tap", "unfolded")
}
_winograd_weight_gradient = dispatch.define(
    "conv_winograd_weight_gradient(Tensor grad, Tensor x, int[] geometry, bool nhwc) -> Tensor",
    lambda grad, x, _, nhwc: dispatch.new_map(x, (grad.shape[1], x.shape[1], 3, 3), nhwc),
    lambda grad, x, *_, out_shape: 18 * x[1] * math.prod(grad),
)


def _is_1x1(p: Problem) -> bool:
    return p.window == (1, 1) and p.geometry.padding == (0, 0)


def _is_product(p: Problem) -> bool:
    """In float32 a GPU keeps to cuDNN, which uses TF32 by default, whereas cuBLAS does not."""
    return _is_1x1(p) and not (p.cuda and p.float32)


def _is_3x3(p: Problem) -> bool:
    return p.window == (3, 3) and p.geometry.stride == (1, 1)


def _reads_one_tap(p: Problem) -> bool:
    """Whether the dilation is so large that all taps but the centre fall in the padding."""
    (height, width), g = p.size, p.geometry
    return (
        _is_3x3(p) and g.padding == g.dilation and g.dilation_h >= height and g.dilation_w >= width
    )


def _laid_out_as(x: Tensor, out: Tensor) -> Tensor:
    if out.shape[2:] == (1, 1) and not is_nhwc(x):
        return out.flatten(1)[:, :, None, None].detach()  # later layers adopt even these strides
    return in_layout_of(x, out)


def _kernel(name: str, fits: Any) -> Candidate:
    def run(
        x: Tensor, weight: Tensor, geometry: Any, epilogue: Any, residual: Any, prepared: Any
    ) -> Tensor:
        residual = None if residual is None else to_nhwc(residual)
        operands = to_nhwc(x), weight, packed(prepared, weight), geometry, False, residual
        return _laid_out_as(x, _KERNELS[name](*operands, *epilogue.kernel_arguments()))

    return Candidate(run, f"conv_{name}", lambda p: p.float32 and fits(p))


def _winograd_backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Any
) -> Gradients:
    want_x, want_weight, want_bias = wanted
    grad, grad_x, grad_weight = to_nhwc(grad), None, None
    if want_x:
        padding = [2 * d - p for d, p in zip(geometry.dilation, geometry.padding, strict=True)]
        reverse = ConvGeometry(1, 1, *padding, *geometry.dilation)
        operands = grad, weight.transpose(0, 1), None, reverse, True, None
        grad_x = in_layout_of(x, _KERNELS["winograd"](*operands, *NO_EPILOGUE.kernel_arguments()))
    if want_weight:
        grad_weight = _winograd_weight_gradient(grad, to_nhwc(x), geometry, is_nhwc(weight))
    return grad_x, grad_weight, pixel_rows(grad).sum(0) if want_bias else None


def _sampled(x: Tensor, geometry: ConvGeometry) -> Tensor:
    """The pixels that a 1x1 convolution reads."""
    return x if geometry.stride == (1, 1) else x[:, :, :: geometry.stride_h, :: geometry.stride_w]


def _finished(x: Tensor, out: Tensor, epilogue: Epilogue, residual: Tensor | None) -> Tensor:
    """A product's NHWC view as an ordinary tensor in the layout of ``x``, after its epilogue."""
    return finish(_laid_out_as(x, out).detach(), epilogue, residual)


def matmul_forward(
    x: Tensor,
    weight: Tensor,
    geometry: Any,
    epilogue: Epilogue,
    residual: Any = None,
    _: Any = None,
) -> Tensor:
    """A 1x1 convolution by whichever matrix product `matmul` chooses, in any dtype."""
    (bias, rest), pixels = epilogue.split_bias(), _sampled(x, geometry)
    rows = matmul(
        pixel_rows(pixels), weight.flatten(1).T, bias if bias is None else bias.to(x.dtype)
    )
    return _finished(x, as_map(rows, pixels), rest, residual)


def matmul_backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Any
) -> Gradients:
    want_x, want_weight, want_bias = wanted
    rows, grad_x = pixel_rows(grad), None
    if want_x:
        grad_x = as_map(matmul(rows, weight.flatten(1)), grad)
        if geometry.stride != (1, 1):
            grad_sampled, grad_x = grad_x, torch.zeros_like(x)
            _sampled(grad_x, geometry).copy_(grad_sampled)
    return (
        grad_x,
        matmul(rows.T, pixel_rows(_sampled(x, geometry))).view_as(weight) if want_weight else None,
        rows.sum(0) if want_bias else None,
    )


def _windows(x: Tensor, weight: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor, Tensor]:
    """The padded x as (N, H, W, C), each window's nine pixel numbers, and the weight's rows."""
    padded = F.pad(
        x.permute(0, 2, 3, 1), (0, 0, *[geometry.padding_w] * 2, *[geometry.padding_h] * 2)
    )
    pixels = torch.arange(math.prod(padded.shape[:3]), device=x.device).view(padded.shape[:3])
    for axis, dilation in enumerate(geometry.dilation, 1):
        pixels = pixels.unfold(axis, 2 * dilation + 1, 1)
    pixels = pixels[..., :: geometry.dilation_h, :: geometry.dilation_w]
    return padded, pixels, (weight.permute(0, 2, 3, 1) if is_nhwc(weight) else weight).flatten(1)


def _columns(padded: Tensor, pixels: Tensor, weight: Tensor) -> Tensor:
    """A row for each window, in the weight's own order, so that the weight is not copied."""
    taps = padded.flatten(0, 2).index_select(0, pixels.flatten()).view(-1, 9, padded.shape[3])
    return (taps if is_nhwc(weight) else taps.transpose(1, 2)).flatten(1)


def _im2col_forward(
    x: Tensor, weight: Tensor, geometry: Any, epilogue: Any, residual: Any, _: Any
) -> Tensor:
    (bias, rest), (padded, pixels, matrix) = epilogue.split_bias(), _windows(x, weight, geometry)
    rows = matmul(_columns(padded, pixels, weight), matrix.T, bias)
    return _finished(x, rows.view(*pixels.shape[:3], -1).permute(0, 3, 1, 2), rest, residual)


def _im2col_backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Any
) -> Gradients:
    (want_x, want_weight, want_bias), (outs, ins, *_) = wanted, weight.shape
    rows, (padded, pixels, matrix) = pixel_rows(grad), _windows(x, weight, geometry)

    def by_tap(products: Tensor) -> Tensor:
        return products.view(-1, 9, ins) if is_nhwc(weight) else products.view(-1, ins, 9).mT

    grad_x = grad_weight = None
    if want_x:
        shares = by_tap(matmul(rows, matrix)).reshape(-1, ins)
        total = x.new_zeros(padded.shape).flatten(0, 2).index_add(0, pixels.flatten(), shares)
        margins = *[-geometry.padding_w] * 2, *[-geometry.padding_h] * 2
        grad_x = F.pad(total.view(padded.shape).permute(0, 3, 1, 2), margins)
    if want_weight:
        grad_weight = by_tap(matmul(rows.T, _columns(padded, pixels, weight))).mT.view(
            outs, ins, 3, 3
        )
    return grad_x, grad_weight, rows.sum(0) if want_bias else None


def _centre_forward(
    x: Tensor, weight: Tensor, _: Any, epilogue: Any, residual: Any, prepared: Any
) -> Tensor:
    centre = derived(prepared, "centre tap", lambda: weight[:, :, 1:2, 1:2].contiguous(), weight)
    return _choose_forward(x, centre, POINTWISE, epilogue, residual, prepared)


def _centre_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, wanted: Any) -> Gradients:
    centre = weight[:, :, 1:2, 1:2].contiguous()
    grad_x, grad_centre, grad_bias = _choose_backward(grad, x, centre, POINTWISE, wanted)
    return grad_x, F.pad(grad_centre, (1, 1, 1, 1)) if wanted[1] else None, grad_bias


def _choose_forward(
    x: Tensor, weight: Tensor, geometry: Any, epilogue: Any, residual: Any, prepared: Any
) -> Tensor:
    forward = _CONVOLUTION.pick_forward(x, weight, geometry, epilogue, False)
    return forward(x, weight, geometry, epilogue, residual, prepared)


def _choose_backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Any) -> Any:
    return _CONVOLUTION.pick_backward(x, weight, geometry)(grad, x, weight, geometry, wanted)


_CONVOLUTION = Convolution(
    "dense_conv",
    forward={
        "gemm": _kernel("gemm", _is_1x1),
        "gemm_paired": _kernel("gemm_paired", _is_1x1),
        "matmul": Candidate(matmul_forward, "", _is_product),
        "winograd": _kernel("winograd", _is_3x3),
        "per_tap": _kernel("per_tap", _is_3x3),
        "unfolded": _kernel(
            "unfolded", lambda p: p.window == (3, 3) and p.geometry.dilation == (1, 1)
        ),
        "im2col": Candidate(_im2col_forward, "gemm", lambda p: p.float32 and _is_3x3(p)),
        "centre_tap": Candidate(_centre_forward, "", _reads_one_tap),
    },
    backward={
        "matmul": Candidate(matmul_backward, "", _is_product),
        "winograd": Candidate(
            _winograd_backward, "conv_winograd", lambda p: p.float32 and _is_3x3(p)
        ),
        "im2col": Candidate(_im2col_backward, "gemm", lambda p: p.float32 and _is_3x3(p)),
        "centre_tap": Candidate(_centre_backward, "", _reads_one_tap),
    },
)


def _in_half(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _CONVOLUTION(dispatch.autocast(x)[0], weight, *rest)


def _upcast(
    x: Tensor, weight: Tensor, geometry: Any, epilogue: Any, residual: Any, prepared: Any
) -> Tensor:
    dtype, parameters = dispatch.compute_dtype(x), [weight, *epilogue.tensors()]
    if (
        all([t is None or t.dtype == torch.float32 for t in parameters])
        and (residual is None or residual.dtype == dtype)
        and not (epilogue.batch_statistics or dispatch.needs_grad(x, residual, *parameters))
    ):
        # Inference under autocast keeps the fused epilogue and the packed weight.
        with torch.autocast("cpu", enabled=False):
            residual = None if residual is None else residual.float()
            out = _choose_forward(
                to_nhwc(x).float(), weight, geometry, epilogue, residual, prepared
            )
        return in_layout_of(x, out).to(dtype)
    bias, rest = epilogue.split_bias()
    out = in_float32(Passes(_choose_forward, _choose_backward, geometry), to_nhwc(x), weight, bias)
    return finish(in_layout_of(x, out).to(dispatch.compute_dtype(x)), rest, residual)


_PRECISION = Precision("dense_conv_precision", _in_half, _upcast)


def run(
    x: Tensor,
    weight: Tensor,
    geometry: ConvGeometry = POINTWISE,
    epilogue: Epilogue = NO_EPILOGUE,
    residual: Tensor | None = None,
    prepared: Prepared | None = None,
) -> Tensor:
    """``epilogue(conv2d(x, weight), residual)``, in NHWC if x or the weight is, as stock's result.

    Where Winograd's algorithm runs, a NaN or an infinity spoils all 4x4 outputs of each tile that
    reads it. ``prepared`` keeps a frozen layer's packed weight.
    """
    # On a GPU, stock's convolution makes this copy itself.
    x = to_nhwc(x) if is_nhwc(weight) and on_cpu(x) else x
    chosen = _PRECISION.pick_for(x, weight, geometry=geometry) or _CONVOLUTION
    return chosen(x, weight, geometry, epilogue, residual, prepared)
