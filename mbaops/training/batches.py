"""The training batches of any step, as a function of the seed and the step alone."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mbaops.data.crops import ORDER_STREAM, Crops
from mbaops.data.dataset import Dataset
from mbaops.data.transform import Transform
from mbaops.training.config import TrainConfig
from mbaops.training.stopping import blocked_signals


def steps_per_epoch(images: int, config: TrainConfig) -> int:
    """Every batch is full: a remainder waits for another epoch, and too few images repeat."""
    return max(1, images // config.images_per_step)


def channels_first(array: np.ndarray) -> np.ndarray:
    """A view of an image or of multi-label planes with the channels first. A map stays as is."""
    return array.transpose(2, 0, 1) if array.ndim == 3 else array


class Batches(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """`batches[index]` is this process's share of that batch's images (N, C, H, W) and labels.

    So a resumed run reads nothing that it skips. The images of a step depend neither on the number
    of processes nor on the number of batches that it accumulates.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: TrainConfig,
        rank: int = 0,
        world_size: int = 1,
        *,
        transform: Transform | None = None,
    ) -> None:
        self.crops = Crops(dataset, config, transform)
        self.config, self.rank, self.world_size = config, rank, world_size
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        config, count = self.config, len(self.crops.samples)
        step, part = divmod(index, config.accumulate)
        epoch, position = divmod(step, steps_per_epoch(count, config))
        if epoch != self._epoch:
            random = np.random.default_rng([config.seed, ORDER_STREAM, epoch])
            self._epoch, self._order = epoch, random.permutation(count)

        images, targets, first = [], [], part * config.batch
        for slot in range(first + self.rank, first + config.batch, self.world_size):
            image = int(self._order[(position * config.images_per_step + slot) % count])
            crop = self.crops.draw(image, config.seed, step, slot)
            images.append(channels_first(crop.image))
            targets.append(channels_first(crop.labels))
        return torch.from_numpy(np.array(images)), torch.from_numpy(np.array(targets))


@dataclass(eq=False)
class Epochs:
    """Has Lightning take one stream of batches for epochs of `length`, with no pause in loading."""

    batches: Iterator[tuple[Tensor, Tensor]]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches


def load_batches(
    batches: Batches, indices: range, workers: int, pin_memory: bool
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """The batches at `indices`. The loading processes ignore signals, and end with this."""
    loader = DataLoader(
        batches, batch_size=None, sampler=indices, num_workers=workers, pin_memory=pin_memory
    )
    with blocked_signals():
        iterator = iter(loader)
    try:
        yield from iterator
    finally:
        # Torch stops the processes in this finaliser, which a traceback can put off for ever.
        if workers:
            iterator.__del__()  # type: ignore[attr-defined]
