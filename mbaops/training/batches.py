"""The training batch of any step, as a function of the seed and the step alone."""

import cv2
import numpy as np
import torch
from torch import Tensor

from mbaops.data.augment import augment
from mbaops.data.dataset import Dataset
from mbaops.training.config import TrainConfig

_ORDER_STREAM, _AUGMENTATION_STREAM = 0, 1


def steps_per_epoch(images: int, batch: int) -> int:
    """Every batch is full: a remainder waits for another epoch, and too few images repeat."""
    return max(1, images // batch)


class Batches(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """`batches[step]` is this process's share of that step's images (N, 3, H, W) and labels.

    So a resumed run reads nothing that it skips, and the data does not depend on the number of
    processes.
    """

    def __init__(
        self, dataset: Dataset, config: TrainConfig, rank: int = 0, world_size: int = 1
    ) -> None:
        self.config, self.task, self.samples = config, dataset.task, dataset.splits["train"]
        self.size = dataset.crop_size(config.crop)
        self.slots = range(rank, config.batch, world_size)
        self.load = dataset.load
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        config = self.config
        epoch, position = divmod(step, steps_per_epoch(len(self.samples), config.batch))
        if epoch != self._epoch:
            random = np.random.default_rng([config.seed, _ORDER_STREAM, epoch])
            self._epoch, self._order = epoch, random.permutation(len(self.samples))

        images, targets = [], []
        for slot in self.slots:
            index = self._order[(position * config.batch + slot) % len(self.samples)]
            image, labels = self.load(self.samples[index])
            random = np.random.default_rng([config.seed, _AUGMENTATION_STREAM, step, slot])
            dense = None if self.task == "classification" else labels
            image, dense = augment(image, dense, self.size, config, random)
            images.append(cv2.split(image))
            target = labels if dense is None else dense
            targets.append(target.transpose(2, 0, 1) if target.ndim == 3 else target)
        return torch.from_numpy(np.array(images)), torch.from_numpy(np.array(targets))
