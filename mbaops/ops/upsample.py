"""The loss and the prediction from small logits, without the full-size logits."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, get_args

import torch
from torch import Tensor

from mbaops import reference
from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.checks import FLOATS, check_int, check_map, check_operand, check_pair
from mbaops.ops.layout import is_nhwc
from mbaops.reference.upsample import Reduction, upsample_class_sums
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

__all__ = ["check_loss_options", "upsample_argmax", "upsample_class_sums", "upsample_cross_entropy"]

_LABELS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def _fake_cross_entropy(
    logits: Tensor, target: Tensor, weight: Any, ignore: int, nhwc: bool, wanted: bool
) -> tuple[Tensor, Tensor]:
    totals = logits.new_empty(3, dtype=dispatch.accumulator(logits.dtype))
    return totals, dispatch.new_map(totals, logits.shape, nhwc, wanted)


_cross_entropy = dispatch.define(
    "upsample_cross_entropy(Tensor logits, Tensor target, Tensor? weight, int ignore_index,"
    " bool nhwc, bool want_gradient) -> (Tensor, Tensor)",
    _fake_cross_entropy,
)
_argmax = dispatch.define(
    "upsample_argmax(Tensor logits, SymInt height, SymInt width, bool nhwc) -> Tensor",
    lambda logits, h, w, _: logits.new_empty((logits.shape[0], h, w), dtype=torch.int64),
)


def _loss_if_labels_fit(totals: Tensor, target: Tensor, classes: int, ignore_index: int) -> Tensor:
    if totals.shape != (3,) or not totals.is_floating_point():
        raise RuntimeError("checked_loss: totals must be those of upsample_cross_entropy")
    if totals.tolist()[2]:
        stray = target[(target != ignore_index) & ((target < 0) | (target >= classes))]
        raise ValueError(
            f"upsample_cross_entropy: target must hold classes from 0 to {classes - 1} or the "
            f"ignore_index {ignore_index}, got {int(stray[0])}"
        )
    return totals[0].clone()


# As an op, the check also runs inside a compiled graph.
_checked_loss = dispatch.define(
    "checked_loss(Tensor totals, Tensor target, SymInt classes, int ignore_index) -> Tensor",
    lambda totals, *_: totals.new_empty(()),
    implementation=_loss_if_labels_fit,
)


def _run_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, want_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the kernel's totals and sum of gradients."""
    totals, grad_sum = _cross_entropy(
        logits, target, weight, ignore_index, is_nhwc(logits), want_gradient
    )
    # Reading the count of stray labels would stall a GPU. There they make the results NaN.
    if on_cpu(totals):
        return _checked_loss(totals, target, logits.shape[1], ignore_index), totals, grad_sum
    return totals[0].clone(), totals, grad_sum


def _training_forward(ignore_index: int, logits: Tensor, target: Tensor, weight: Any) -> Any:
    loss, totals, grad_sum = _run_cross_entropy(logits, target, weight, ignore_index, True)
    return loss, (logits, target, weight, totals, grad_sum)


def _training_backward(_: Any, wanted: Any, grad: Tensor, *saved: Any) -> Any:
    logits, _, _, (_, inverse_count, _), grad_sum = saved
    return (grad_sum * (grad * inverse_count)).to(logits.dtype), None, None


_training = differentiable(
    "UpsampleCrossEntropy",
    _training_forward,
    _training_backward,
    lambda ignore_index, logits, target, weight: reference.upsample_cross_entropy(
        logits, target, weight, ignore_index
    ),
)


def _loss_on_kernel(logits: Tensor, target: Tensor, weight: Any, ignore_index: int) -> Tensor:
    if dispatch.needs_grad(logits):
        return _training(ignore_index, logits, target.long(), weight)
    return _run_cross_entropy(logits, target.long(), weight, ignore_index, False)[0]


def _argmax_on_kernel(logits: Tensor, size: Sequence[int]) -> Tensor:
    return _argmax(logits.detach(), *size, is_nhwc(logits))


def _loss_sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    """The label after the last class is the one to ignore."""
    weight = draw.noise((p.channels,), draw.wide, 0.2).exp()
    return draw.map(), draw.labels(p.channels + 1, p.to_size), weight, p.channels


_LOSS = Choice(
    "upsample_cross_entropy",
    reference.upsample_cross_entropy,
    _loss_sample,
    kernel=Candidate(_loss_on_kernel, "upsample_cross_entropy"),
)
_ARGMAX = Choice(
    "upsample_argmax",
    reference.upsample_argmax,
    lambda p, draw: (draw.map(), p.to_size),
    kernel=Candidate(_argmax_on_kernel, "upsample_argmax"),
)


def _check_logits(op: str, logits: Tensor) -> None:
    check_map(op, "logits", logits)
    if 0 in logits.shape[1:]:
        raise ValueError(f"{op}: logits must have classes and pixels, got {tuple(logits.shape)}")


def check_loss_options(op: str, reduction: Any, label_smoothing: Any, align_corners: Any) -> None:
    """Requires options that `upsample_cross_entropy` takes."""
    if reduction not in get_args(Reduction):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"{op}: label_smoothing must be from 0 to 1, got {label_smoothing!r}")


def upsample_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = 255,
    *,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    align_corners: bool = False,
) -> Tensor:
    """``F.cross_entropy(F.interpolate(logits, (H, W), mode="bilinear"), target, ...)``.

    The loss is float32, or float64 for float64 logits. It is zero where every label is ignored.
    A label that is neither a class nor ``ignore_index`` raises an error, also under
    ``torch.compile``. On a GPU it makes the loss and its gradient NaN.

    Args:
        logits: (N, C, h, w).
        target: (N, H, W) integer labels.
        weight: (C,) class weights, which get no gradient.
    """
    op = "upsample_cross_entropy"
    _check_logits(op, logits)
    check_operand(op, "target", target, (logits.shape[0], "H", "W"), logits, _LABELS)
    if 0 in target.shape[1:]:
        raise ValueError(f"{op}: target must have pixels, got shape {tuple(target.shape)}")
    if weight is not None:
        check_operand(op, "weight", weight, (logits.shape[1],), logits, FLOATS)
        if dispatch.needs_grad(weight):
            raise ValueError(f"{op}: weight gets no gradient, but it requires one")
        weight = weight.to(dispatch.accumulator(logits.dtype))
    ignore_index = check_int(op, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
    check_loss_options(op, reduction, label_smoothing, align_corners)
    if reduction != "mean" or label_smoothing or align_corners:
        return reference.upsample_cross_entropy(
            logits,
            target,
            weight,
            ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            align_corners=align_corners,
        )
    chosen = _LOSS.pick(logits, dispatch.needs_grad(logits), to_size=target.shape[1:])
    return chosen(logits, target, weight, ignore_index)


def upsample_argmax(
    logits: Tensor, size: int | Sequence[int], *, align_corners: bool = False
) -> Tensor:
    """``F.interpolate(logits, size, mode="bilinear").argmax(1)``: (N, C, h, w) to (N, H, W)."""
    op = "upsample_argmax"
    _check_logits(op, logits)
    size = check_pair(op, "size", size, 1)
    if align_corners:
        return reference.upsample_argmax(logits, size, align_corners=True)
    return _ARGMAX.pick(logits, to_size=size)(logits, size)
