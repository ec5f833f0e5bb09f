"""The loss and the prediction from small logits, in stock PyTorch."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Reduction = Literal["mean", "sum", "none"]


def resize_logits(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """The logits at ``size``, in float32 at least."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.interpolate(wide, tuple(size), mode="bilinear", align_corners=align_corners)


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
    """The cross-entropy of the resized logits. Its mean is zero where no pixel has any weight."""
    resized, target = resize_logits(logits, target.shape[1:], align_corners), target.long()
    if weight is not None:
        weight = weight.detach().to(resized.dtype)
    loss = F.cross_entropy(
        resized,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="sum" if reduction == "mean" else reduction,
        label_smoothing=label_smoothing,
    )
    if reduction != "mean":
        return loss
    counted = target != ignore_index
    total = counted.sum() if weight is None else (weight[target * counted] * counted).sum()
    return loss / torch.where(total == 0, torch.inf, total.to(loss.dtype))


def class_sums(probabilities: Tensor, truth: Tensor, counted: Tensor) -> Tensor:
    """For each class, the sums of its probability, of that on its own pixels, and of those pixels.

    ``truth`` marks the pixels of each class, and ``counted`` those to sum. The result is (3, C).
    """
    probabilities, truth = probabilities.where(counted, 0), truth & counted
    maps = probabilities, probabilities.where(truth, 0), truth
    return torch.stack([values.sum((0, 2, 3), dtype=probabilities.dtype) for values in maps])


def upsample_class_sums(
    logits: Tensor, target: Tensor, ignore_index: int = 255, *, align_corners: bool = False
) -> Tensor:
    """The `class_sums` of the resized logits' softmax. A label that is no class makes them NaN."""
    probabilities = resize_logits(logits, target.shape[1:], align_corners).softmax(1)
    classes = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    labels = target.long()[:, None]
    truth, counted = labels == classes, labels != ignore_index
    has_stray = (counted & ((labels < 0) | (labels >= logits.shape[1]))).any()
    return class_sums(probabilities, truth, counted) * torch.where(has_stray, torch.nan, 1)


def upsample_argmax(
    logits: Tensor, size: int | Sequence[int], *, align_corners: bool = False
) -> Tensor:
    """The class of each pixel of the resized logits."""
    size = (size, size) if isinstance(size, int) else size
    # max() is several times faster than argmax() over an outer dimension.
    return resize_logits(logits, size, align_corners).max(1).indices
