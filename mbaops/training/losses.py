"""Cross-entropy, focal, OHEM and Dice losses for every task. Ignored labels count in none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.data.layouts.layout import IGNORED
from mbaops.ops.upsample import check_loss_options, upsample_class_sums, upsample_cross_entropy
from mbaops.reference.upsample import Reduction, class_sums, resize_logits
from mbaops.training.config import weighted_loss

_FOCAL_GAMMA = 2
# OHEM keeps the pixels whose true class has less than this probability, and at least this share.
_OHEM_PROBABILITY = 0.7
_OHEM_KEEPS_ONE_IN = 16


class _Pixels(NamedTuple):
    """Each field has the target's shape."""

    labelled: Tensor
    #: Minus the logarithm of the true label's probability.
    errors: Tensor
    #: The cross-entropy with class weights and smoothing. It is zero where the label is ignored.
    losses: Tensor
    weights: Tensor


class Loss(nn.Module):
    """The sum of the named `terms`, which is 0 when every label is `IGNORED`.

    Logits are (N, K, h, w), and are resized bilinearly to the target. The target is (N, H, W)
    class indices, or (N, K, H, W) of 0 and 1, which makes the cross-entropy binary for each class.

    Args:
        terms: any of "cross_entropy", "focal", "ohem" and "dice", or a multiple such as "2*dice".
        weight: multiplies the pixels that have the class. Dice, a mean over classes, ignores it.
        align_corners: as in `F.interpolate`.
        label_smoothing: as in `F.cross_entropy`. Focal and OHEM still judge how hard a pixel is by
            its true label, and Dice ignores it.
    """

    weight: Tensor | None

    def __init__(
        self,
        terms: Sequence[str],
        weight: Tensor | None = None,
        *,
        align_corners: bool = False,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_loss_options("Loss", "mean", label_smoothing, align_corners)
        self.terms = [weighted_loss(term) for term in terms]
        self.align_corners, self.label_smoothing = align_corners, label_smoothing
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        is_binary = target.dim() == 4
        if is_binary:
            logits = resize_logits(logits, target.shape[2:], self.align_corners)
        else:
            target = target.long()
        pixels, values = None, []
        for factor, name in self.terms:
            if name == "dice":
                value = _dice(self._class_sums(logits, target))
            elif name == "cross_entropy" and not is_binary:
                value = self._cross_entropy(logits, target, "mean")
            else:
                pixels = pixels or (self._binary if is_binary else self._pixels)(logits, target)
                value = _OF_PIXELS[name](pixels)
            values.append(value if factor == 1 else factor * value)
        return sum(values[1:], values[0])

    def _cross_entropy(self, logits: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
        return upsample_cross_entropy(
            logits,
            target,
            self.weight,
            IGNORED,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
            align_corners=self.align_corners,
        )

    def _pixels(self, logits: Tensor, target: Tensor) -> _Pixels:
        errors = upsample_cross_entropy(
            logits, target, None, IGNORED, reduction="none", align_corners=self.align_corners
        )
        labelled = target != IGNORED
        weights = labelled.to(errors.dtype)
        if self.weight is not None:
            weights = weights * self.weight[target.clamp(0, len(self.weight) - 1)]
        if self.label_smoothing:
            return _Pixels(labelled, errors, self._cross_entropy(logits, target, "none"), weights)
        return _Pixels(labelled, errors, errors * weights, weights)

    def _binary(self, resized: Tensor, target: Tensor) -> _Pixels:
        labelled, truth = target != IGNORED, target.clamp_min(0).to(resized.dtype)
        weights = labelled.to(resized.dtype)
        if self.weight is not None:
            weights = weights * (1 + truth * (self.weight[:, None, None] - 1))
        losses = errors = F.binary_cross_entropy_with_logits(resized, truth, reduction="none")
        if self.label_smoothing:
            truth = truth + self.label_smoothing * (0.5 - truth)
            losses = F.binary_cross_entropy_with_logits(resized, truth, reduction="none")
        return _Pixels(labelled, errors, losses * weights, weights)

    def _class_sums(self, logits: Tensor, target: Tensor) -> Tensor:
        if target.dim() == 4:
            return class_sums(logits.sigmoid(), target > 0, target != IGNORED)
        return upsample_class_sums(logits, target, IGNORED, align_corners=self.align_corners)


def _mean(losses: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return losses.sum() / torch.where(total > 0, total, torch.inf)


def _focal(pixels: _Pixels) -> Tensor:
    return _mean(pixels.losses * torch.expm1(-pixels.errors).pow(_FOCAL_GAMMA), pixels.weights)


def _ohem(pixels: _Pixels) -> Tensor:
    """No shape depends on the labels, so that the host need not wait for a GPU."""
    errors, labelled = pixels.errors.detach(), pixels.labelled
    candidates = errors.masked_fill(~labelled, -torch.inf).flatten()
    hardest = candidates.topk(max(1, candidates.numel() // _OHEM_KEEPS_ONE_IN)).values
    easiest_kept = hardest.gather(0, (labelled.sum() // _OHEM_KEEPS_ONE_IN - 1).clamp_min(0)[None])
    is_hard = (errors >= easiest_kept) | (torch.exp(-errors) < _OHEM_PROBABILITY)
    return _mean(pixels.losses * is_hard, pixels.weights * is_hard)


_OF_PIXELS: dict[str, Callable[[_Pixels], Tensor]] = {
    "cross_entropy": lambda pixels: _mean(pixels.losses, pixels.weights),
    "focal": _focal,
    "ohem": _ohem,
}


def _dice(sums: Tensor) -> Tensor:
    """One minus the soft Dice score over the whole batch, averaged over the classes present."""
    predicted, overlap, area = sums.unbind()
    scores = 2 * overlap / (predicted + area).clamp_min(1)
    present = (area > 0).to(scores.dtype)
    return _mean((1 - scores) * present, present)
