"""Cross-entropy, focal, OHEM and Dice losses for every task. Ignored labels count in none."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.data.layouts.layout import IGNORED
from mbaops.ops.upsample import upsample_cross_entropy

_FOCAL_GAMMA = 2
# OHEM keeps the pixels whose true class has less than this probability, and at least this share.
_OHEM_PROBABILITY = 0.7
_OHEM_KEEPS_ONE_IN = 16


class Loss(nn.Module):
    """The sum of the named `terms`, which is 0 when every label is `IGNORED`.

    Logits are (N, K, h, w), and are resized bilinearly to the target. The target is (N, H, W)
    class indices, or (N, K, H, W) of 0 and 1, which makes the cross-entropy binary for each class.
    `weight` multiplies the pixels that have the class; Dice, a mean over classes, does not use it.
    """

    weight: Tensor | None

    def __init__(self, terms: Sequence[str], weight: Tensor | None = None) -> None:
        super().__init__()
        self.terms = list(terms)
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        is_binary = target.dim() == 4
        if self.terms == ["cross_entropy"] and not is_binary:
            return upsample_cross_entropy(logits, target.long(), self.weight, IGNORED)

        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if logits.shape[2:] != target.shape[-2:]:
            logits = F.interpolate(logits, target.shape[-2:], mode="bilinear")
        labelled, truth = target != IGNORED, target.clamp_min(0)
        weights = labelled.to(logits.dtype)
        if is_binary:
            truth = truth.to(logits.dtype)
            errors = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
            if self.weight is not None:
                weights = weights * (1 + truth * (self.weight[:, None, None] - 1))
        else:
            truth = truth.long()
            errors = F.cross_entropy(logits, truth, reduction="none")
            if self.weight is not None:
                weights = weights * self.weight[truth]

        terms = {
            "cross_entropy": lambda: _mean(errors, weights),
            "focal": lambda: _mean(errors * torch.expm1(-errors).pow(_FOCAL_GAMMA), weights),
            "ohem": lambda: _mean(errors, weights * _is_hard(errors.detach(), labelled)),
            "dice": lambda: _dice(logits, truth, labelled),
        }
        return torch.stack([terms[name]() for name in self.terms]).sum()


def _mean(errors: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return (errors * weights).sum() / torch.where(total > 0, total, 1)


def _is_hard(errors: Tensor, labelled: Tensor) -> Tensor:
    """No shape depends on the labels, so that the host need not wait for a GPU."""
    candidates = errors.masked_fill(~labelled, -torch.inf).flatten()
    hardest = candidates.topk(max(1, candidates.numel() // _OHEM_KEEPS_ONE_IN)).values
    easiest_kept = hardest.gather(0, (labelled.sum() // _OHEM_KEEPS_ONE_IN - 1).clamp_min(0)[None])
    return (errors >= easiest_kept) | (torch.exp(-errors) < _OHEM_PROBABILITY)


def _dice(logits: Tensor, truth: Tensor, labelled: Tensor) -> Tensor:
    """One minus the soft Dice score over the whole batch, averaged over the classes present."""
    if truth.dim() == 4:
        probabilities = logits.sigmoid()
    else:
        classes = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
        probabilities = logits.softmax(1)
        truth, labelled = truth[:, None] == classes, labelled[:, None]
    probabilities, truth = probabilities * labelled, truth * labelled
    area = truth.sum((0, 2, 3))
    overlap = (probabilities * truth).sum((0, 2, 3))
    scores = 2 * overlap / (probabilities.sum((0, 2, 3)) + area).clamp_min(1)
    return _mean(1 - scores, (area > 0).to(scores.dtype))
