"""The loss and the prediction from small logits, without the full-size logits."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable
from mbaops.ops.checks import FLOATS, check_int, check_map, check_operand, check_pair
from mbaops.ops.layout import is_nhwc
from mbaops.reference import upsample as reference
from mbaops.reference.upsample import Reduction
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_LABELS = (torch.int64, torch.int32, torch.int16, torch.uint8)
# The kernels take a reduction by its index here.
_REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
#: A loss's ``ignore_index``, ``reduction``, ``label_smoothing`` and ``align_corners``.
_Options = tuple[int, Reduction, float, bool]


def _new_wide(logits: Tensor, *shape: int) -> Tensor:
    return logits.new_empty(shape, dtype=dispatch.accumulator(logits.dtype))


def _fake_cross_entropy(logits: Tensor, target: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *_, reduction, _, _, nhwc, wanted = others
    loss = _new_wide(logits, *(target.shape if _REDUCTIONS[reduction] == "none" else ()))
    return loss, _new_wide(logits, 2), dispatch.new_map(loss, logits.shape, nhwc, wanted)


_cross_entropy = dispatch.define(
    "upsample_cross_entropy(Tensor logits, Tensor target, Tensor? weight, Tensor? pixel_factors,"
    " int ignore_index, int reduction, float smoothing, bool align_corners, bool nhwc,"
    " bool want_gradient) -> (Tensor, Tensor, Tensor)",
    _fake_cross_entropy,
)
_class_sums = dispatch.define(
    "upsample_class_sums(Tensor logits, Tensor target, int ignore_index, bool align_corners,"
    " bool nhwc) -> (Tensor, Tensor)",
    lambda logits, *_: (_new_wide(logits, 3, logits.shape[1]), _new_wide(logits, 2)),
)
_class_sums_backward = dispatch.define(
    "upsample_class_sums_backward(Tensor logits, Tensor target, Tensor grad, int ignore_index,"
    " bool align_corners, bool nhwc) -> Tensor",
    lambda logits, _, grad, *others: dispatch.new_map(grad, logits.shape, others[-1]),
)
_argmax = dispatch.define(
    "upsample_argmax(Tensor logits, SymInt height, SymInt width, bool align_corners, bool nhwc)"
    " -> Tensor",
    lambda logits, h, w, *_: logits.new_empty((logits.shape[0], h, w), dtype=torch.int64),
)


def _copy_if_labels_fit(
    result: Tensor, totals: Tensor, target: Tensor, classes: int, ignore_index: int, op: str
) -> Tensor:
    """The last of a kernel's ``totals`` is the number of stray labels."""
    if target.dim() != 3 or target.dtype != torch.int64:
        raise RuntimeError("checked_labels: target must be the labels that the kernel took")
    if totals.tolist()[-1]:
        stray = target[(target != ignore_index) & ((target < 0) | (target >= classes))]
        raise ValueError(
            f"{op}: target must hold classes from 0 to {classes - 1} or the "
            f"ignore_index {ignore_index}, got {int(stray[0])}"
        )
    return result.clone()


# As an op, the check also runs inside a compiled graph.
_checked_labels = dispatch.define(
    "checked_labels(Tensor result, Tensor totals, Tensor target, SymInt classes, int ignore_index,"
    " str op) -> Tensor",
    lambda result, *_: torch.empty_like(result),
    implementation=_copy_if_labels_fit,
)


def _checked(
    op: str, result: Tensor, totals: Tensor, logits: Tensor, target: Tensor, ignore_index: int
) -> Tensor:
    """Reading the count of stray labels would stall a GPU. There they make the results NaN."""
    if not on_cpu(totals):
        return result
    return _checked_labels(result, totals, target, logits.shape[1], ignore_index, op)


def _loss_forward(
    options: _Options, logits: Tensor, target: Tensor, weight: Any, training: bool = True
) -> Any:
    """A mean or a sum gets its gradient in the same pass, up to a factor."""
    ignore_index, reduction, smoothing, align_corners = options
    settings = ignore_index, _REDUCTIONS.index(reduction), smoothing, align_corners, is_nhwc(logits)
    loss, totals, grad_sum = _cross_entropy(
        logits, target, weight, None, *settings, training and reduction != "none"
    )
    loss = _checked("upsample_cross_entropy", loss, totals, logits, target, ignore_index)
    return loss, (logits, target, weight, totals, grad_sum)


def _loss_backward(options: _Options, _: Any, grad: Tensor, *saved: Any) -> Any:
    ignore_index, reduction, smoothing, align_corners = options
    logits, target, weight, totals, grad_sum = saved
    if reduction == "none":
        settings = ignore_index, _REDUCTIONS.index("sum"), smoothing, align_corners, is_nhwc(logits)
        grad_sum = _cross_entropy(logits, target, weight, grad, *settings, True)[2]
        grad_logits = grad_sum if on_cpu(totals) else grad_sum * totals[0]
    else:
        grad_logits = grad_sum * (grad * totals[0])
    return grad_logits.to(logits.dtype), None, None


def _loss_on_stock(options: _Options, logits: Tensor, target: Tensor, weight: Any) -> Tensor:
    ignore_index, reduction, smoothing, align_corners = options
    return reference.upsample_cross_entropy(
        logits,
        target,
        weight,
        ignore_index,
        reduction=reduction,
        label_smoothing=smoothing,
        align_corners=align_corners,
    )


_trained_loss = differentiable(
    "UpsampleCrossEntropy", _loss_forward, _loss_backward, _loss_on_stock
)


def _loss_on_kernel(options: _Options, logits: Tensor, target: Tensor, weight: Any) -> Tensor:
    if dispatch.needs_grad(logits):
        return _trained_loss(options, logits, target.long(), weight)
    return _loss_forward(options, logits, target.long(), weight, False)[0]


def _sums_forward(options: tuple[int, bool], logits: Tensor, target: Tensor) -> Any:
    sums, totals = _class_sums(logits, target, *options, is_nhwc(logits))
    sums = _checked("upsample_class_sums", sums, totals, logits, target, options[0])
    return sums, (logits, target)


def _sums_backward(
    options: tuple[int, bool], _: Any, grad: Tensor, logits: Tensor, target: Tensor
) -> Any:
    grad_logits = _class_sums_backward(logits, target, grad, *options, is_nhwc(logits))
    return grad_logits.to(logits.dtype), None


def _sums_on_stock(options: tuple[int, bool], logits: Tensor, target: Tensor) -> Tensor:
    return reference.upsample_class_sums(logits, target, options[0], align_corners=options[1])


def _argmax_on_kernel(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    return _argmax(logits.detach(), *size, align_corners, is_nhwc(logits))


def _loss_sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    """The label after the last class is the one to ignore."""
    options = p.channels, p.traits[0], 0.3 * ("smoothed" in p.traits), "aligned" in p.traits
    weight = draw.noise((p.channels,), draw.wide, 0.2).exp()
    return options, draw.map(), draw.labels(p.channels + 1, p.to_size), weight


def _sums_sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    return (p.channels, "aligned" in p.traits), draw.map(), draw.labels(p.channels + 1, p.to_size)


_LOSS = Choice(
    "upsample_cross_entropy",
    _loss_on_stock,
    _loss_sample,
    kernel=Candidate(_loss_on_kernel, "upsample_cross_entropy"),
)
_CLASS_SUMS = Choice(
    "upsample_class_sums",
    _sums_on_stock,
    _sums_sample,
    kernel=Candidate(
        differentiable("UpsampleClassSums", _sums_forward, _sums_backward, _sums_on_stock),
        "upsample_class_sums",
    ),
)
_ARGMAX = Choice(
    "upsample_argmax",
    lambda logits, size, aligned: reference.upsample_argmax(logits, size, align_corners=aligned),
    lambda p, draw: (draw.map(), p.to_size, "aligned" in p.traits),
    kernel=Candidate(_argmax_on_kernel, "upsample_argmax"),
)


def _check_logits(op: str, logits: Tensor) -> None:
    check_map(op, "logits", logits)
    if 0 in logits.shape[1:]:
        raise ValueError(f"{op}: logits must have classes and pixels, got {tuple(logits.shape)}")


def _check_labelled(op: str, logits: Tensor, target: Tensor, ignore_index: Any) -> int:
    _check_logits(op, logits)
    check_operand(op, "target", target, (logits.shape[0], "H", "W"), logits, _LABELS)
    if 0 in target.shape[1:]:
        raise ValueError(f"{op}: target must have pixels, got shape {tuple(target.shape)}")
    return check_int(op, "ignore_index", ignore_index, -(2**63), 2**63 - 1)


def _check_align_corners(op: str, align_corners: Any) -> None:
    if not isinstance(align_corners, bool):
        raise TypeError(f"{op}: align_corners must be True or False, got {align_corners!r}")


def check_loss_options(op: str, reduction: Any, label_smoothing: Any, align_corners: Any) -> None:
    """Requires options that `upsample_cross_entropy` takes."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not isinstance(label_smoothing, (int, float)):
        raise TypeError(f"{op}: label_smoothing must be a float, got {label_smoothing!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be from 0 to 1, got {label_smoothing}")
    _check_align_corners(op, align_corners)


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
        ignore_index: the label of pixels that do not count.
        reduction: "mean", "sum", or "none" for the (N, H, W) losses of the pixels.
        label_smoothing: the share of each label, from 0 to 1, that is spread over all classes.
        align_corners: as in `F.interpolate`.
    """
    op = "upsample_cross_entropy"
    ignore_index = _check_labelled(op, logits, target, ignore_index)
    check_loss_options(op, reduction, label_smoothing, align_corners)
    if weight is not None:
        check_operand(op, "weight", weight, (logits.shape[1],), logits, FLOATS)
        if dispatch.needs_grad(weight):
            raise ValueError(f"{op}: weight gets no gradient, but it requires one")
        weight = weight.to(dispatch.accumulator(logits.dtype))
    traits: tuple[str, ...] = (reduction, "smoothed") if label_smoothing > 0 else (reduction,)
    traits += ("aligned",) if align_corners else ()
    chosen = _LOSS.pick(
        logits, dispatch.needs_grad(logits), to_size=target.shape[1:], traits=traits
    )
    options = ignore_index, reduction, float(label_smoothing), align_corners
    return chosen(options, logits, target, weight)


def upsample_class_sums(
    logits: Tensor, target: Tensor, ignore_index: int = 255, *, align_corners: bool = False
) -> Tensor:
    """What a Dice loss needs of the softmax of the resized logits, summed over labelled pixels.

    The result is (3, C). For each class it has the sum of its probability, the sum of that over the
    class's own pixels, and the number of those. The arguments are `upsample_cross_entropy`'s.
    """
    op = "upsample_class_sums"
    ignore_index = _check_labelled(op, logits, target, ignore_index)
    _check_align_corners(op, align_corners)
    traits = ("aligned",) if align_corners else ()
    chosen = _CLASS_SUMS.pick(
        logits, dispatch.needs_grad(logits), to_size=target.shape[1:], traits=traits
    )
    return chosen((ignore_index, align_corners), logits, target.long())


def upsample_argmax(
    logits: Tensor, size: int | Sequence[int], *, align_corners: bool = False
) -> Tensor:
    """``F.interpolate(logits, size, mode="bilinear").argmax(1)``: (N, C, h, w) to (N, H, W).

    ``align_corners`` is that of `F.interpolate`.
    """
    op = "upsample_argmax"
    _check_logits(op, logits)
    _check_align_corners(op, align_corners)
    size = check_pair(op, "size", size, 1)
    chosen = _ARGMAX.pick(logits, to_size=size, traits=("aligned",) if align_corners else ())
    return chosen(logits, size, align_corners)
