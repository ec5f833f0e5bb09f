"""Drawing classes by their rarity, from the counts that the data check has already made."""

import numpy as np

from mbaops.data.dataset import Dataset
from mbaops.data.layouts.layout import IGNORED

# Classes that are rarer than this are all drawn about equally often.
_RAREST_SHARE = 0.01
# A class in fewer images is drawn less often, since a model would learn those images by heart.
_ENOUGH_IMAGES = 10


class RareClasses:
    """A class's chance is inversely proportional to its share of the labels, plus 1%."""

    def __init__(self, dataset: Dataset, split: str) -> None:
        positions = {sample: index for index, sample in enumerate(dataset.splits[split])}
        holders: list[set[int]] = [set() for _ in dataset.scheme.names]
        for code, samples in dataset.survey.holders.items():
            if 0 <= (index := dataset.scheme.classes.get(code, IGNORED)) < len(holders):
                holders[index].update(positions[s] for s in samples if s in positions)
        self.holders = [np.array(sorted(images), np.int64) for images in holders]
        variety = np.minimum([len(images) for images in holders], _ENOUGH_IMAGES)
        weights = variety / (dataset.class_shares(split) + _RAREST_SHARE)
        self.chances = weights / weights.sum()

    def draw(self, image: int, random: np.random.Generator) -> tuple[int, int]:
        """A class, and the index of a training image that holds it: `image`, if that one does."""
        wanted = int(random.choice(len(self.chances), p=self.chances))
        holders = self.holders[wanted]
        return wanted, image if image in holders else int(random.choice(holders))


def pixel_of(
    labels: np.ndarray, wanted: int, random: np.random.Generator
) -> tuple[int, int] | None:
    """The row and column of a random pixel of a class, unless resizing has left it none."""
    pixels = np.flatnonzero(labels == wanted if labels.ndim == 2 else labels[..., wanted] == 1)
    return divmod(int(random.choice(pixels)), labels.shape[1]) if pixels.size else None
