"""The training batch of any step, as a function of the seed and the step alone."""

from collections.abc import Generator

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mbaops.data.augment import augment
from mbaops.data.dataset import Dataset
from mbaops.training.config import TrainConfig
from mbaops.training.rare_classes import RareClasses, pixel_of
from mbaops.training.stopping import blocked_signals

_ORDER_STREAM, _AUGMENTATION_STREAM, _RARITY_STREAM = range(3)


def steps_per_epoch(images: int, batch: int) -> int:
    """Every batch is full: a remainder waits for another epoch, and too few images repeat."""
    return max(1, images // batch)


class Batches(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """`batches[step]` is this process's share of that step's images (N, C, H, W) and labels.

    So a resumed run reads nothing that it skips, and the data does not depend on the number of
    processes. Images are resized to the model's working size, if any, before they are cropped.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: TrainConfig,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.config, self.task, self.samples = config, dataset.task, dataset.splits["train"]
        self.size = dataset.crop_size(config.crop)
        self.augmentation = config if dataset.can_mirror else config.without_mirrors()
        self.rare = RareClasses(dataset) if config.rare_crops else None
        self.slots = range(rank, config.batch, world_size)
        self.load, self.statistics = dataset.load_resized, dataset.band_statistics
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
            wanted, rarity = None, np.random.default_rng([config.seed, _RARITY_STREAM, step, slot])
            if self.rare and rarity.random() < config.rare_crops:
                wanted, index = self.rare.draw(index, rarity)
            image, labels = self.load(self.samples[index])
            random = np.random.default_rng([config.seed, _AUGMENTATION_STREAM, step, slot])
            dense = None if self.task == "classification" else labels
            centre = None if wanted is None or dense is None else pixel_of(dense, wanted, rarity)
            image, dense = augment(
                image, dense, self.size, self.augmentation, random, centre=centre, **self.statistics
            )
            images.append(cv2.split(image))
            target = labels if dense is None else dense
            targets.append(target.transpose(2, 0, 1) if target.ndim == 3 else target)
        return torch.from_numpy(np.array(images)), torch.from_numpy(np.array(targets))


def load_batches(
    batches: Batches, steps: range, workers: int, pin_memory: bool
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """The batches of `steps`. The loading processes ignore signals, and end when this is closed."""
    loader = DataLoader(
        batches, batch_size=None, sampler=steps, num_workers=workers, pin_memory=pin_memory
    )
    with blocked_signals():
        iterator = iter(loader)
    try:
        yield from iterator
    finally:
        # Torch stops the processes in this finaliser, which a traceback can put off for ever.
        if workers:
            iterator.__del__()  # type: ignore[attr-defined]
