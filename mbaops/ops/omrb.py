"""The overlap MobileNetV2 residual block (OMRB), which merges the branches of MBA-ASPP."""

from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dense_conv, dispatch, norm_act
from mbaops.ops.autograd import differentiable
from mbaops.ops.checks import check_batch, check_map, check_operand
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.mrb import mrb
from mbaops.ops.prepared import Prepared, derived
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.omrb import omrb_paths as reference_paths
from mbaops.selection.choice import Candidate, Choice

_OP = "omrb"

_forward = dispatch.define(
    "omrb_forward(Tensor z, Tensor? dropout, Tensor affine, float eps) -> (Tensor, Tensor)",
    lambda z, *_: (dispatch.new_map(z, z.shape, True), dispatch.new_map(z, z.shape, True)),
)
_backward = dispatch.define(
    "omrb_backward(Tensor grad_normed, Tensor grad_vertical, Tensor z, Tensor? dropout,"
    " Tensor affine, float eps) -> (Tensor, Tensor)",
    lambda _, __, z, dropout, affine, eps: (
        dispatch.new_map(z, z.shape, True),
        affine.new_empty(affine.shape),
    ),
)


class _Moments(torch.autograd.Function):
    """Each channel's mean and biased variance, in the accumulator's dtype."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> tuple[Tensor, Tensor]:
        _, mean, variance = norm_act.forward([z], Epilogue(batch_statistics=True))
        ctx.save_for_backward(z, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        z, mean = ctx.saved_tensors
        count = z.numel() // z.shape[1]
        slope = grad_variance * (2 / count)
        offset = grad_mean / count - slope * mean
        rows = torch.addcmul(offset, z.permute(0, 2, 3, 1), slope)
        return rows.permute(0, 3, 1, 2).to(z.dtype)


def _paths_backward(eps: float, wanted: Any, grads: Any, *saved: Any) -> Any:
    grad_z, grad_affine = _backward(*grads, *saved, eps)
    return grad_z, None, grad_affine


def _paths_reference(eps: float, z: Tensor, dropout: Tensor | None, affine: Tensor) -> Any:
    ln_weight, ln_bias, scale, shift = affine
    norm = Epilogue(weight=scale, bias=shift)
    normed, vertical = reference_paths(z.to(affine.dtype), norm, ln_weight, ln_bias, eps, 0)
    return normed.to(z.dtype), (vertical if dropout is None else vertical * dropout).to(z.dtype)


_paths = differentiable(
    "OmrbPaths",
    lambda eps, *inputs: (_forward(*inputs, eps), inputs),
    _paths_backward,
    _paths_reference,
)


def _affine(z: Tensor, norm: Epilogue, ln_weight: Tensor, ln_bias: Tensor) -> Tensor:
    """The kernel's table: LayerNorm's weight and bias, then BatchNorm's scale and shift."""
    wide, mean, variance = dispatch.accumulator(z.dtype), norm.running_mean, norm.running_var
    if norm.batch_statistics:
        mean, variance = _Moments.apply(z)
        norm_act.update_running(norm, z, mean.detach(), variance.detach())
    elif mean is not None:
        mean = mean.clone()  # a later training step may move it before this one's backward pass
    scale = z.new_ones(z.shape[1], dtype=wide) if norm.weight is None else norm.weight.to(wide)
    shift = torch.zeros_like(scale) if norm.bias is None else norm.bias.to(wide)
    if mean is not None and variance is not None:
        scale = scale * torch.rsqrt(variance.to(wide) + norm.eps)
        shift = shift - mean * scale
    return torch.stack([ln_weight.to(wide), ln_bias.to(wide), scale, shift])


def _on_kernel(
    z: Tensor,
    norm: Epilogue,
    ln_weight: Tensor,
    ln_bias: Tensor,
    eps: float,
    dropout: float,
    prepared: Any,
) -> tuple[Tensor, Tensor]:
    z = to_nhwc(z)
    affine = derived(
        None if norm.batch_statistics else prepared,
        f"affine {z.dtype}",
        lambda: _affine(z, norm, ln_weight, ln_bias),
        *(*norm.tensors(), ln_weight, ln_bias),
    )
    noise = torch.dropout(torch.ones_like(z), dropout, True) if dropout else None
    return _paths(eps, z, noise, affine)


_CHOICE = Choice(
    "omrb_paths",
    lambda *arguments: reference_paths(*arguments[:-1]),
    kernel=Candidate(_on_kernel, "omrb_forward"),
)


def omrb_paths(
    z: Tensor,
    norm: Epilogue,
    ln_weight: Tensor,
    ln_bias: Tensor,
    ln_eps: float,
    dropout: float,
    prepared: Prepared | None = None,
) -> tuple[Tensor, Tensor]:
    """``layer_norm(z)`` over channels and ``dropout(relu(batch_norm(z)))``, in one pass over z."""
    chosen = _CHOICE.pick(z, dispatch.needs_grad(z, ln_weight))
    return chosen(z, norm, ln_weight, ln_bias, ln_eps, dropout, prepared)


def omrb(
    x: Tensor,
    w_overlap: Tensor,
    bn_weight: Tensor,
    bn_bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    ln_weight: Tensor,
    ln_bias: Tensor,
    w_expand: Tensor,
    b_expand: Tensor | None,
    w_depthwise: Tensor,
    b_depthwise: Tensor | None,
    w_project: Tensor,
    b_project: Tensor | None,
    training: bool = False,
    momentum: float = 0.1,
    bn_eps: float = 1e-5,
    ln_eps: float = 1e-6,
    dropout: float = 0.0,
) -> Tensor:
    """With ``z = conv1x1(x)``: ``dropout(relu(batch_norm(z))) + mrb(layer_norm(z))``.

    Args:
        x: (N, in, H, W). The output, (N, C, H, W), keeps its memory format.
        w_overlap: (C, in, 1, 1).
        bn_weight, bn_bias, running_mean, running_var: (C,), as ``F.batch_norm`` takes them.
        ln_weight, ln_bias: (C,). LayerNorm acts on the channels of each pixel.
        w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project: as ``mrb`` takes them.
        training: whether to use batch statistics, update the running ones, and apply dropout.
        momentum: the step of that update.
        bn_eps, ln_eps: added to each norm's variance.
        dropout: the probability of dropping a value of the BatchNorm path.
    """
    x, w_overlap = dispatch.autocast(x, w_overlap)
    check_map(_OP, "x", x)
    check_operand(_OP, "w_overlap", w_overlap, ("C", x.shape[1], 1, 1), x)
    if not training and running_mean is None:
        raise ValueError(f"{_OP}: evaluation needs running_mean and running_var, got None")
    vectors: dict[str, Any] = {"ln_weight": ln_weight, "ln_bias": ln_bias}
    vectors |= {k: v for k, v in (("bn_weight", bn_weight), ("bn_bias", bn_bias)) if v is not None}
    if running_mean is not None or running_var is not None:
        vectors |= {"running_mean": running_mean, "running_var": running_var}
    for name, vector in vectors.items():
        check_operand(
            _OP, name, vector, w_overlap.shape[:1], x, (x.dtype, dispatch.accumulator(x.dtype))
        )
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_OP}: dropout must be from 0 to 1, got {dropout}")
    if training:
        check_batch(_OP, x.shape)
    norm = Epilogue(running_mean, running_var, bn_weight, bn_bias, eps=bn_eps)._replace(
        batch_statistics=training, momentum=momentum
    )
    z = dense_conv.run(x, w_overlap)
    normed, vertical = omrb_paths(z, norm, ln_weight, ln_bias, ln_eps, dropout if training else 0)
    weights = (w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project)
    return in_layout_of(x, mrb(normed, *weights, vertical))
