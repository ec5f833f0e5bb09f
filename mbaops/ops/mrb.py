"""The MobileNetV2 residual block (MRB): a 1x1, a depthwise 3x3 and a 1x1 convolution."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable, differentiable_in_float32
from mbaops.ops.cast import cast_together
from mbaops.ops.checks import check_map, check_operand, operand_dtypes
from mbaops.ops.convolution import Precision, stock_backward, stock_forward
from mbaops.ops.dense_conv import matmul_backward, matmul_forward
from mbaops.ops.layout import in_layout_of, is_nhwc, to_nchw, to_nhwc
from mbaops.ops.mrb_tiles import KERNELS, Block
from mbaops.ops.mrb_tiles import FusedConv as FusedConv
from mbaops.ops.prepared import derived
from mbaops.ops.tf32 import convolutions_use_tf32
from mbaops.reference.activation import HARDSWISH, NONE
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue, with_bias
from mbaops.reference.geometry import POINTWISE
from mbaops.reference.mrb import mrb as reference_mrb
from mbaops.reference.mrb import mrb_hidden as reference_hidden
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate, Choice, Run
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_OP = "mrb"


def is_standard(layers: Sequence[FusedConv]) -> bool:
    """Whether the epilogues are those of `mrb`."""
    activations = [layer.epilogue.activation for layer in layers]
    has_norm = any([layer.epilogue.has_norm() for layer in layers])
    return activations == [HARDSWISH, HARDSWISH, NONE] and not has_norm


def _fake_mma(x: Tensor, *rest: Any) -> Tensor:
    w_project, _, _, nhwc = rest[4:8]
    return dispatch.new_map(x, (x.shape[0], w_project.shape[0], *x.shape[2:]), nhwc)


def _fake_hidden_backward(
    grad: Tensor, hidden: Tensor, weight: Tensor, bias: Any, want_out: bool
) -> tuple[Tensor, ...]:
    return (
        dispatch.new_map(hidden, hidden.shape, True, want_out),
        dispatch.new_map(hidden, hidden.shape, True),
        hidden.new_empty(hidden.shape[1]),
        hidden.new_empty(weight.shape),
        hidden.new_empty(hidden.shape[1]),
    )


_hidden_forward = dispatch.define(
    "mrb_hidden_forward(Tensor hidden, Tensor weight, Tensor? bias) -> Tensor",
    lambda hidden, *_: dispatch.new_map(hidden, hidden.shape, True),
    lambda hidden, *_, out_shape: 18 * math.prod(hidden),
)
_hidden_backward = dispatch.define(
    "mrb_hidden_backward(Tensor grad, Tensor hidden, Tensor weight, Tensor? bias, bool want_out)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_hidden_backward,
    lambda grad, *_, out_shape: 36 * math.prod(grad),
)


_mma = dispatch.define(
    "mrb_mma_forward(Tensor x, Tensor? w_expand, Tensor? b_expand, Tensor w_depthwise,"
    " Tensor? b_depthwise, Tensor w_project, Tensor? b_project, Tensor? residual, bool nhwc,"
    f" Tensor? ln_weight, Tensor? ln_bias, float ln_eps, {dispatch.EPILOGUE}) -> Tensor",
    _fake_mma,
    lambda x, w_expand, _, w_depthwise, *rest, out_shape: (
        2 * x[0] * x[2] * x[3] * w_depthwise[0] * ((x[1] if w_expand else 0) + 9 + out_shape[1])
    ),
)
_NO_NORMS = None, None, 0.0, *NO_EPILOGUE.kernel_arguments()
# The registers of the tensor-core kernel hold this many channels of x and of the output.
_MOST_CHANNELS = 256


def _fits_projection(p: Problem) -> bool:
    multiplies = p.hardware.architecture >= 80 and (p.half or "tf32" in p.traits)
    return multiplies and p.out_channels <= _MOST_CHANNELS and "standard" in p.traits


def fits_tensor_cores(p: Problem) -> bool:
    """Whether `on_tensor_cores` can compute the problem."""
    return p.half and not p.training and p.channels <= _MOST_CHANNELS and _fits_projection(p)


def on_tensor_cores(
    x: Tensor, layers: Sequence[FusedConv], residual: Any, nhwc: bool, norms: Any = _NO_NORMS
) -> Tensor:
    """The whole block in one kernel. ``norms`` are the raw op's arguments from ``ln_weight`` on."""
    return _mma(x, *_operands(layers), residual, nhwc, *norms)


def _differentiable(forward: Run, kernel: str, supports: Any) -> Candidate:
    """Makes a candidate of ``forward(x, layers, residual, nhwc, want_hidden)``.

    That takes x in NHWC. It gives the output in either layout, and if asked the hidden map before
    its first activation.
    """

    def run(x: Tensor, layers: Sequence[FusedConv], residual: Any, nhwc: bool) -> Tensor:
        if needs_grad(x, layers, residual):
            # torch.compile refuses a tensor that an autograd function gets twice.
            residual = x.view_as(x) if residual is x else residual
            out = _training((forward, nhwc), to_nhwc(x), residual, *_operands(layers))
        else:
            out, _ = forward(to_nhwc(x), layers, residual, nhwc, False)
        return to_nhwc(out) if nhwc else to_nchw(out)

    return Candidate(run, kernel, supports)


def _cpu_kernel(name: str) -> Candidate:
    def run(x: Tensor, layers: Any, residual: Any, _: bool, want_hidden: bool) -> Any:
        return KERNELS[name](x, Block(*layers), residual, want_hidden)

    return _differentiable(run, name, lambda p: p.float32)


def _around_hidden_kernel(pointwise: Run, x: Tensor, layers: Any, residual: Any, *_: bool) -> Any:
    expand, depthwise, project = layers
    hidden = pointwise(x, expand.weight, POINTWISE, with_bias(expand.epilogue.bias))
    filtered = _hidden_forward(hidden, depthwise.weight, depthwise.epilogue.bias)
    return pointwise(filtered, project.weight, POINTWISE, project.epilogue, residual), hidden


def _around(pointwise: Run) -> Candidate:
    run = partial(_around_hidden_kernel, pointwise)
    return _differentiable(run, "mrb_hidden_forward", lambda p: "standard" in p.traits)


def _expand_then_fused(x: Tensor, layers: Any, residual: Any, nhwc: bool, want_hidden: bool) -> Any:
    w_expand, b_expand, *others = _operands(layers)
    # Only cuDNN uses TF32 by default. It adds a bias in a pass of its own, which the kernel saves.
    pointwise = stock_forward if x.dtype == torch.float32 else matmul_forward
    early, late = (b_expand, None) if want_hidden else (None, b_expand)
    hidden = pointwise(x, w_expand, POINTWISE, with_bias(early))
    return _mma(hidden, None, late, *others, residual, nhwc, *_NO_NORMS), hidden


def _stock(x: Tensor, layers: Sequence[FusedConv], residual: Any, nhwc: bool) -> Tensor:
    out = reference_mrb(x, *[*_operands(layers), residual])
    return to_nhwc(out) if nhwc else to_nchw(out)


def sample_layers(p: Problem, draw: Draw) -> list[FusedConv]:
    """The layers of a problem that `describe` has described."""
    hidden = p.operand[0]
    shapes = p.operand, (hidden, 1, 3, 3), (p.out_channels, hidden, 1, 1)
    operands = [t for s in shapes for t in (draw.weight(*s), draw.vector(s[0], wide=False))]
    if p.training:
        operands[0].mul_(0.3)  # the gradient of a Hardswish jumps at -3 and at 3
    return _standard_layers(operands)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    x, layers = draw.map(), sample_layers(p, draw)
    residual = draw.map(p.out_channels) if "residual" in p.traits else None
    return x, layers, residual, "to_nhwc" in p.traits


# A candidate takes x, the layers, a residual and whether the output is to be NHWC.
CHOICE = Choice(
    _OP,
    _stock,
    _sample,
    fused=_cpu_kernel("mrb_forward"),
    fused_paired=_cpu_kernel("mrb_paired_forward"),
    tensor_cores=Candidate(on_tensor_cores, "mrb_mma_forward", fits_tensor_cores),
    expand_then_fused=_differentiable(_expand_then_fused, "mrb_mma_forward", _fits_projection),
    matmul=_around(matmul_forward),
    conv=_around(stock_forward),
)
# The backward pass always runs the hidden kernel. This chooses for the two 1x1 convolutions.
_BACKWARD = Choice("mrb_backward", stock_backward, matmul=Candidate(matmul_backward))


def describe(x: Tensor, layers: Sequence[FusedConv], nhwc: bool, *traits: str) -> dict[str, Any]:
    """The fields of a block's `Problem`."""
    expand, _, project = layers
    traits += ("to_nhwc",) if nhwc else ()
    traits += ("standard",) if is_standard(layers) else ()
    if x.dtype == torch.float32 and not on_cpu(x) and convolutions_use_tf32():
        traits += ("tf32",)
    shape, out_channels = expand.weight.shape, project.weight.shape[0]
    return {"operand": shape, "out_channels": out_channels, "traits": traits}


def needs_grad(x: Tensor, layers: Sequence[FusedConv], *others: Tensor | None) -> bool:
    return torch.is_grad_enabled() and dispatch.needs_grad(x, *_operands(layers), *others)


def _in_one_dtype(x: Tensor, layers: Sequence[FusedConv], residual: Any, nhwc: bool) -> Tensor:
    details = describe(x, layers, nhwc, *(() if residual is None else ("residual",)))
    return CHOICE.pick(x, needs_grad(x, layers, residual), **details)(x, layers, residual, nhwc)


def _standard_layers(operands: Sequence[Any]) -> list[FusedConv]:
    w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project = operands
    return [
        FusedConv(w_expand, Epilogue(bias=b_expand, activation=HARDSWISH)),
        FusedConv(w_depthwise, Epilogue(bias=b_depthwise, activation=HARDSWISH)),
        FusedConv(w_project, with_bias(b_project)),
    ]


def _operands(layers: Sequence[FusedConv]) -> list[Any]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.epilogue.bias)]


def _training_forward(options: Any, x: Tensor, residual: Any, *operands: Any) -> Any:
    """Saves one hidden map where stock PyTorch saves four."""
    forward, nhwc = options
    out, hidden = forward(x, _standard_layers(operands), residual, nhwc, True)
    return out, (x, None, *operands, hidden)


def _upcast_forward(_: Any, x: Tensor, residual: Any, *operands: Any) -> Any:
    """Saves no hidden map, so the backward pass computes it again."""
    with torch.no_grad():
        return _in_one_dtype(x, _standard_layers(operands), residual, True), None


def _training_backward(_: Any, wanted: Any, grad: Tensor, x: Tensor, __: Any, *saved: Any) -> Any:
    w_expand, b_expand, w_depthwise, b_depthwise, w_project, _, *kept = saved
    want_x, _, want_expand, *_, want_project, want_bias = wanted
    pointwise = _BACKWARD.pick(x, True, operand=w_expand.shape, out_channels=w_project.shape[0])
    hidden = kept[0] if kept else matmul_forward(x, w_expand, POINTWISE, with_bias(b_expand))
    grad = to_nhwc(grad)
    grad_filtered, *_ = pointwise(grad, hidden, w_project, POINTWISE, (True, False, False))
    filtered, grad_hidden, *of_middle = _hidden_backward(
        grad_filtered, hidden, w_depthwise, b_depthwise, want_project
    )
    del grad_filtered
    # Without a gradient for the weight, only the shape of its input matters.
    filtered = filtered if want_project else hidden
    grad_x, of_expand, _ = pointwise(
        grad_hidden, x, w_expand, POINTWISE, (want_x, want_expand, False)
    )
    _, *of_project = pointwise(
        grad, filtered, w_project, POINTWISE, (False, want_project, want_bias)
    )
    return grad_x, grad, of_expand, *of_middle, *of_project


def _training_reference(_: Any, x: Tensor, residual: Any, *operands: Any) -> Tensor:
    return reference_mrb(x, *[*operands, residual])


_training = differentiable("Mrb", _training_forward, _training_backward, _training_reference)
_in_float32 = differentiable_in_float32(
    "UpcastMrb", _upcast_forward, _training_backward, _training_reference
)


def _cast(layers: Sequence[FusedConv], dtype: torch.dtype) -> list[FusedConv]:
    tensors = cast_together(_operands(layers), dtype)
    return [
        FusedConv(weight, layer.epilogue._replace(bias=bias))
        for layer, weight, bias in zip(layers, tensors[::2], tensors[1::2], strict=True)
    ]


def autocast_layers(x: Tensor, layers: Sequence[FusedConv]) -> Sequence[FusedConv]:
    """The layers in the dtype in which they compute ``x``. Frozen layers keep these copies."""
    dtype, operands = dispatch.compute_dtype(x), _operands(layers)
    if all([tensor is None or tensor.dtype == dtype for tensor in operands]):
        return layers
    name = f"layers {dtype} {len(layers)}"
    return derived(layers[0].prepared, name, lambda: _cast(layers, dtype), *operands)


def _in_half(x: Tensor, layers: Sequence[FusedConv], residual: Any, nhwc: bool) -> Tensor:
    x, residual = dispatch.autocast(x, residual)
    return _in_one_dtype(x, autocast_layers(x, layers), residual, nhwc)


def _upcast(x: Tensor, layers: Sequence[FusedConv], residual: Any, nhwc: bool) -> Tensor:
    residual = x.view_as(x) if residual is x else residual
    out = _in_float32(None, to_nhwc(x), residual, *_operands(layers))
    return (out if nhwc else to_nchw(out)).to(dispatch.compute_dtype(x))


_PRECISION = Precision("mrb_precision", _in_half, _upcast)


def run_mrb(
    x: Tensor, layers: Sequence[FusedConv], residual: Tensor | None, nhwc: bool | None = None
) -> Tensor:
    """``mrb`` without its checks.

    ``nhwc`` is the layout of the output, which by default is that of x.
    """
    run = _PRECISION.pick_for(x, layers[0].weight) or _in_one_dtype
    return run(x, layers, residual, is_nhwc(x) if nhwc is None else nhwc)


def _hidden_gradients(_: Any, wanted: Any, grad: Tensor, *saved: Any) -> Any:
    _, grad_hidden, _, grad_weight, grad_bias = _hidden_backward(grad, *saved, False)
    return grad_hidden, grad_weight, grad_bias


_hidden = differentiable(
    "MrbHidden",
    lambda _, *inputs: (_hidden_forward(*inputs), inputs),
    _hidden_gradients,
    lambda _, *inputs: reference_hidden(*inputs),
)
_HIDDEN = Choice(
    "mrb_hidden",
    reference_hidden,
    lambda p, draw: (
        draw.map(),
        draw.weight(p.channels, 1, 3, 3),
        draw.vector(p.channels, wide=False),
    ),
    kernel=Candidate(
        lambda hidden, *layer: in_layout_of(hidden, _hidden(None, to_nhwc(hidden), *layer)),
        "mrb_hidden_forward",
    ),
)


def _check_layer(x: Tensor, name: str, weight: Any, bias: Any, shape: tuple[Any, ...]) -> None:
    dtypes = operand_dtypes(x)
    check_operand(_OP, f"w_{name}", weight, shape, x, dtypes)
    if weight.numel() == 0:
        raise ValueError(f"{_OP}: w_{name} must not be empty, got shape {tuple(weight.shape)}")
    if bias is not None:
        check_operand(_OP, f"b_{name}", bias, weight.shape[:1], x, dtypes)


def checked_layers(
    x: Tensor, channels: int, out_channels: int | str, operands: Sequence[Any]
) -> list[FusedConv]:
    """The layers of the six weights and biases that ``mrb`` takes."""
    w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project = operands
    _check_layer(x, "expand", w_expand, b_expand, ("hidden", channels, 1, 1))
    _check_layer(x, "depthwise", w_depthwise, b_depthwise, (w_expand.shape[0], 1, 3, 3))
    _check_layer(x, "project", w_project, b_project, (out_channels, w_expand.shape[0], 1, 1))
    return _standard_layers(operands)


def mrb_hidden(hidden: Tensor, w_depthwise: Tensor, b_depthwise: Tensor | None) -> Tensor:
    """The part of ``mrb`` between its 1x1 convolutions: Hardswish, depthwise 3x3, Hardswish."""
    return _HIDDEN.pick(hidden)(*dispatch.autocast(hidden, w_depthwise, b_depthwise))


def mrb(
    x: Tensor,
    w_expand: Tensor,
    b_expand: Tensor | None,
    w_depthwise: Tensor,
    b_depthwise: Tensor | None,
    w_project: Tensor,
    b_project: Tensor | None,
    residual: Tensor | None = None,
) -> Tensor:
    """``project(hardswish(depthwise(hardswish(expand(x))))) + residual``.

    Training saves one hidden map where stock PyTorch saves four.

    Args:
        x: (N, in, H, W). The output keeps its memory format; channels-last is the faster.
        w_expand: (hidden, in, 1, 1).
        b_expand: (hidden,). Any bias may be None.
        w_depthwise: (hidden, 1, 3, 3), applied with a padding of 1.
        b_depthwise: (hidden,).
        w_project: (out, hidden, 1, 1).
        b_project: (out,).
        residual: (N, out, H, W).
    """
    check_map(_OP, "x", x)
    operands = w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project
    layers = checked_layers(x, x.shape[1], "out", operands)
    if residual is not None:
        shape = x.shape[0], w_project.shape[0], *x.shape[2:]
        check_operand(_OP, "residual", residual, shape, x, operand_dtypes(x))
    return run_mrb(x, layers, residual)
