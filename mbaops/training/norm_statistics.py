"""Measuring BatchNorm's statistics anew, on whole training images.

Averaged statistics are not those of averaged weights. And crops, above all those around rare
classes, have other statistics than the whole images that a model is used on.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from mbaops.data.crops import STATISTICS_STREAM
from mbaops.data.dataset import Dataset
from mbaops.training.module import TrainingModule

_MOST_IMAGES, _MOST_PIXELS = 96, 17_000_000
_LONGEST_SIDE = 1024
_LARGEST_BATCH, _BATCH_PIXELS = 6, 3_000_000


class NormStatistics:
    """Covers the norms of `module` that are in training mode now, and so leaves frozen ones out."""

    def __init__(self, module: TrainingModule, dataset: Dataset) -> None:
        self.module, self.dataset = module, dataset
        self.norms = [
            layer
            for layer in module.model.modules()
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)
            and layer.training
            and layer.num_batches_tracked is not None
        ]

    def measure(self, must_stop: Callable[[], bool]) -> None:
        """The module must be in eval mode. Every process calls this, on the same images."""
        module = self.module
        if not self.norms or module.progress.step == 0 or self.dataset.task == "classification":
            return
        before = [
            (norm.momentum, norm.get_buffer("num_batches_tracked").clone()) for norm in self.norms
        ]
        try:
            for count, indices in enumerate(self._batches(), 1):
                if must_stop():
                    break
                for norm in self.norms:
                    norm.training, norm.momentum = True, 1 / count
                module(self._images(indices).to(module.device))
        finally:
            for norm, (momentum, batches) in zip(self.norms, before, strict=True):
                norm.training, norm.momentum = False, momentum
                norm.get_buffer("num_batches_tracked").copy_(batches)

    def _batches(self) -> list[list[int]]:
        """Before the last step they cost about as much as the validation that follows.

        A batch has two images or more, since a norm after a global pooling sees one value of each.
        """
        dataset, config = self.dataset, self.module.config
        images, size = len(dataset.splits["train"]), dataset.preprocessing.size
        pixels = min(
            math.prod(size) if size else dataset.pixels("train") // images, _LONGEST_SIDE**2
        )
        batch = min(images, _LARGEST_BATCH, max(2, _BATCH_PIXELS // pixels))
        count = min(images, _MOST_IMAGES, _MOST_PIXELS // pixels)
        if self.module.progress.step < config.steps:
            count = min(count, max(batch, len(dataset.splits["val"])))
        order = np.random.default_rng([config.seed, STATISTICS_STREAM]).permutation(images)
        return order[: count - count % batch].reshape(-1, batch).tolist() if batch > 1 else []

    def _images(self, indices: list[int]) -> Tensor:
        """Each is cut to its middle, at the size that all of them have."""
        images = [self.dataset.load_resized(self.dataset.splits["train"][i])[0] for i in indices]
        height, width = np.min([image.shape[:2] for image in images], 0).clip(max=_LONGEST_SIDE)
        corners = [(np.subtract(image.shape[:2], (height, width)) // 2) for image in images]
        middles = [
            image[top : top + height, left : left + width]
            for image, (top, left) in zip(images, corners, strict=True)
        ]
        return torch.from_numpy(np.stack(middles)).permute(0, 3, 1, 2)
