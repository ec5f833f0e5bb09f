"""Averaging a model's probabilities over scales and a mirror image."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.models.config import Task


class ViewEnsemble(nn.Module):
    """Stands in for `model`: it returns the logits of the mean probabilities, at input size."""

    # Its logits have the input's size, so there is nothing to align.
    align_corners = False

    def __init__(self, model: nn.Module, task: Task, scales: Sequence[float], flip: bool) -> None:
        super().__init__()
        if not scales or not all(0.1 <= scale <= 4 for scale in scales):
            raise InputError(f"scales must be from 0.1 to 4, got {list(scales)}")
        self.model, self.task = model, task
        self.views = list(product(scales, (False, True) if flip else (False,)))

    def forward(self, x: Tensor) -> Tensor:
        total = self._probabilities(x, *self.views[0])
        for scale, mirrored in self.views[1:]:
            total += self._probabilities(x, scale, mirrored)
        mean = total.div_(len(self.views))
        if self.task == "multilabel":
            return mean.logit_(1e-6)
        return mean.clamp_min_(torch.finfo(mean.dtype).tiny).log_()

    def logits(self, x: Tensor) -> Tensor:
        return self(x)

    def _probabilities(self, x: Tensor, scale: float, mirrored: bool) -> Tensor:
        view = _resized(x, [max(1, round(side * scale)) for side in x.shape[2:]])
        logits = self.model(view.flip(-1) if mirrored else view)
        if self.task != "classification":
            logits = _resized(logits.flip(-1) if mirrored else logits, list(x.shape[2:]))
        return logits.sigmoid() if self.task == "multilabel" else logits.softmax(1)


def _resized(x: Tensor, size: list[int]) -> Tensor:
    return x if list(x.shape[2:]) == size else F.interpolate(x, size, mode="bilinear")
