"""The MobileNetV2 residual block (MRB): a 1x1, a depthwise 3x3 and a 1x1 convolution."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable, differentiable_in_float32
from mbaops.ops.checks import check_map, check_operand, operand_dtypes
from mbaops.ops.convolution import Precision, stock_backward, stock_forward
from mbaops.ops.dense_conv import matmul_backward, matmul_forward
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.prepared import Prepared, packed
from mbaops.reference.activation import HARDSWISH, NONE, activate
from mbaops.reference.epilogue import Epilogue, with_bias
from mbaops.reference.geometry import POINTWISE, ConvGeometry
from mbaops.reference.mrb import mrb_hidden as reference_hidden
from mbaops.selection.choice import Candidate, Choice, Run
from mbaops.selection.problem import Problem

_OP = "mrb"
_SAME_3X3 = ConvGeometry(1, 1, 1, 1)


class FusedConv(NamedTuple):
    """One of the block's three convolutions."""

    weight: Tensor
    epilogue: Epilogue
    prepared: Prepared | None = None


def is_standard(layers: Sequence[FusedConv]) -> bool:
    """Whether the epilogues are those of `mrb`. Only the CPU's fused kernel takes others."""
    activations = [layer.epilogue.activation for layer in layers]
    has_norm = any([layer.epilogue.has_norm() for layer in layers])
    return activations == [HARDSWISH, HARDSWISH, NONE] and not has_norm


def _fake_block(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    w_expand, _, w_project, _, _, _, want_hidden, *_ = rest
    batch, _, *size = x.shape
    return (
        dispatch.new_map(x, (batch, w_project.shape[0], *size), True),
        dispatch.new_map(x, (batch, w_expand.shape[0], *size), True, want_hidden),
    )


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


def _fits_kernel(p: Problem) -> bool:
    if not p.cuda:
        return p.float32
    # The kernel multiplies half types on tensor cores, and its registers hold 128 channels.
    fits = p.half and p.hardware.architecture >= 80 and max(p.channels, p.out_channels) <= 128
    return fits and "standard" in p.traits and not p.training


def _kernel(name: str) -> Candidate:
    epilogues = (
        dispatch.epilogue_schema(f"{layer}_") for layer in ("expand", "depthwise", "project")
    )
    kernel = dispatch.define(
        f"{name}(Tensor x, Tensor w_expand, Tensor w_depthwise, Tensor w_project,"
        " Tensor? packed_expand, Tensor? packed_project, Tensor? residual, bool want_hidden,"
        f" {', '.join(epilogues)}) -> (Tensor, Tensor)",
        _fake_block,
        lambda x, expand, _, project, *rest, out_shape: (
            2 * x[0] * x[2] * x[3] * expand[0] * (x[1] + 9 + project[0])
        ),
    )

    def run(x: Tensor, layers: Sequence[FusedConv], residual: Any, want_hidden: bool) -> Any:
        expand, depthwise, project = layers
        panels = [
            packed(layer.prepared, layer.weight) if x.dtype == torch.float32 else None
            for layer in (expand, project)
        ]
        fields = [field for layer in layers for field in layer.epilogue.kernel_arguments()]
        weights = expand.weight, depthwise.weight, project.weight
        return kernel(x, *weights, *panels, residual, want_hidden, *fields)

    return Candidate(run, name, _fits_kernel)


def _around_hidden_kernel(pointwise: Run, x: Tensor, layers: Any, residual: Any, _: bool) -> Any:
    expand, depthwise, project = layers
    hidden = pointwise(x, expand.weight, POINTWISE, with_bias(expand.epilogue.bias))
    filtered = _hidden_forward(hidden, depthwise.weight, depthwise.epilogue.bias)
    return pointwise(filtered, project.weight, POINTWISE, project.epilogue, residual), hidden


def _stock(x: Tensor, layers: Sequence[FusedConv], residual: Any, _: Any) -> Any:
    (w_expand, first, _), depthwise, project = layers
    hidden = stock_forward(x, w_expand, POINTWISE, first._replace(activation=NONE, slope=None))
    x = activate(hidden, first.activation, first.slope)
    x = stock_forward(x, depthwise.weight, _SAME_3X3, depthwise.epilogue)
    return stock_forward(x, project.weight, POINTWISE, project.epilogue, residual), hidden


def _around(pointwise: Run) -> Candidate:
    run = partial(_around_hidden_kernel, pointwise)
    return Candidate(run, "mrb_hidden_forward", lambda p: "standard" in p.traits)


# A candidate gives the output, and if asked the hidden map before its first activation.
_FORWARD = Choice(
    _OP,
    _stock,
    fused=_kernel("mrb_forward"),
    fused_paired=_kernel("mrb_paired_forward"),
    matmul=_around(matmul_forward),
    conv=_around(stock_forward),
)
# The backward pass always runs the hidden kernel. This chooses for the two 1x1 convolutions.
_BACKWARD = Choice("mrb_backward", stock_backward, matmul=Candidate(matmul_backward))


def _pick_forward(x: Tensor, layers: Sequence[FusedConv], training: bool) -> Run:
    expand, _, project = layers
    return _FORWARD.pick(
        x,
        training,
        operand=expand.weight.shape,
        out_channels=project.weight.shape[0],
        traits=("standard",) if is_standard(layers) else (),
    )


def _standard_layers(operands: Sequence[Any]) -> list[FusedConv]:
    w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project = operands
    return [
        FusedConv(w_expand, Epilogue(bias=b_expand, activation=HARDSWISH)),
        FusedConv(w_depthwise, Epilogue(bias=b_depthwise, activation=HARDSWISH)),
        FusedConv(w_project, with_bias(b_project)),
    ]


def _operands(layers: Sequence[FusedConv]) -> list[Any]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.epilogue.bias)]


def _training_forward(forward: Run | None, x: Tensor, residual: Any, *operands: Any) -> Any:
    """Saves one hidden map where stock PyTorch saves four.

    With no ``forward`` it saves none, and the backward pass computes that map again.
    """
    layers, keeps_hidden = _standard_layers(operands), forward is not None
    out, hidden = (forward or _pick_forward(x, layers, False))(x, layers, residual, keeps_hidden)
    return out, (x, None, *operands, hidden)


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
    return _stock(x, _standard_layers(operands), residual, False)[0]


_PASSES = _training_forward, _training_backward, _training_reference
_training = differentiable("Mrb", *_PASSES)
_in_float32 = differentiable_in_float32("UpcastMrb", *_PASSES)


def _in_one_dtype(x: Tensor, layers: Sequence[FusedConv], residual: Any) -> Tensor:
    training = torch.is_grad_enabled() and dispatch.needs_grad(x, residual, *_operands(layers))
    forward = _pick_forward(x, layers, training)
    if not training or forward is _stock:
        return in_layout_of(x, forward(to_nhwc(x), layers, residual, False)[0])
    # torch.compile refuses a tensor that an autograd function gets twice.
    residual = x.view_as(x) if residual is x else residual
    return in_layout_of(x, _training(forward, to_nhwc(x), residual, *_operands(layers)))


def _in_half(x: Tensor, layers: Sequence[FusedConv], residual: Any) -> Tensor:
    x, residual, *operands = dispatch.autocast(x, residual, *_operands(layers))
    return _in_one_dtype(x, _standard_layers(operands), residual)


def _upcast(x: Tensor, layers: Sequence[FusedConv], residual: Any) -> Tensor:
    residual = x.view_as(x) if residual is x else residual
    out = _in_float32(None, to_nhwc(x), residual, *_operands(layers))
    return in_layout_of(x, out).to(dispatch.compute_dtype(x))


_PRECISION = Precision("mrb_precision", _in_half, _upcast)


def run_mrb(x: Tensor, layers: Sequence[FusedConv], residual: Tensor | None) -> Tensor:
    """``mrb`` without its checks. In float32 inference on the CPU it takes any epilogues."""
    return (_PRECISION.pick_for(x, layers[0].weight) or _in_one_dtype)(x, layers, residual)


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
    _check_layer(x, "expand", w_expand, b_expand, ("hidden", x.shape[1], 1, 1))
    _check_layer(x, "depthwise", w_depthwise, b_depthwise, (w_expand.shape[0], 1, 3, 3))
    _check_layer(x, "project", w_project, b_project, ("out", w_expand.shape[0], 1, 1))
    if residual is not None:
        shape = x.shape[0], w_project.shape[0], *x.shape[2:]
        check_operand(_OP, "residual", residual, shape, x, operand_dtypes(x))
    operands = w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project
    return run_mrb(x, _standard_layers(operands), residual)
