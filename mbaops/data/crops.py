"""The augmented samples that training sees, each a function of the seed and its place alone."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from mbaops.data.augment import augment
from mbaops.data.dataset import Dataset
from mbaops.data.options import Augmentation
from mbaops.data.rare_classes import RareClasses, pixel_of
from mbaops.data.samples import Sample
from mbaops.data.seeding import seeded
from mbaops.data.transform import Transform, UserTransform

# Each use of random numbers has a stream of its own, so that one setting leaves the others' alone.
ORDER_STREAM, _AUGMENTATION_STREAM, _RARITY_STREAM, _USER_STREAM, STATISTICS_STREAM = range(5)
_EXAMPLES = 4


class Crop(NamedTuple):
    """`labels` are in the form that `Dataset.load` gives."""

    sample: Sample
    image: np.ndarray
    labels: np.ndarray


class Crops:
    """An image of the first split is resized to the working size, transformed, and then cropped."""

    def __init__(
        self, dataset: Dataset, settings: Augmentation, transform: Transform | None = None
    ) -> None:
        split = "train" if "train" in dataset.splits else next(iter(dataset.splits))
        self.dataset, self.samples = dataset, dataset.splits[split]
        self.size = dataset.crop_size(settings.crop, split)
        self._settings = settings if dataset.can_mirror else settings.without_mirrors()
        self._statistics, self._is_dense = dataset.band_statistics, dataset.task != "classification"
        self._rare = RareClasses(dataset, split) if settings.rare_crops else None
        self._transform = None if transform is None else self._tried(transform)

    def draw(self, index: int, seed: int, *place: int) -> Crop:
        """A crop of the image at `index`, or of another one that holds a rare class."""
        wanted = None
        if self._rare:
            rarity = np.random.default_rng([seed, _RARITY_STREAM, *place])
            if rarity.random() < self._settings.rare_crops:
                wanted, index = self._rare.draw(index, rarity)
        sample = self.samples[index]
        seeds = np.random.SeedSequence([seed, _USER_STREAM, *place]).generate_state(2).tolist()
        with seeded(seeds[0]) if callable(sample.image) else nullcontext():
            image, labels = self.dataset.load_resized(sample)
        dense = labels if self._is_dense else None
        if self._transform:
            image, dense = self._transform(image, dense, seeds[1])
        centre = None if wanted is None or dense is None else pixel_of(dense, wanted, rarity)
        random = np.random.default_rng([seed, _AUGMENTATION_STREAM, *place])
        image, dense = augment(
            image, dense, self.size, self._settings, random, centre=centre, **self._statistics
        )
        return Crop(sample, image, labels if dense is None else dense)

    def _tried(self, function: Transform) -> UserTransform:
        """A transform that crops the images sets the size of the crops, unless `crop` has."""
        chosen = self.samples[:: max(1, len(self.samples) // _EXAMPLES)][:_EXAMPLES]
        loaded = map(self.dataset.load_resized, chosen)
        examples = [(image, labels if self._is_dense else None) for image, labels in loaded]
        transform = UserTransform(function, len(self.dataset.scheme.names), examples)
        if transform.size and self._is_dense:
            self.size = self.size if self._settings.crop else transform.size
            self.dataset.notes.append(
                "the transform gives {1}x{0} images, and validation does without it; if it "
                "resizes them, set size=({0}, {1}) too".format(*transform.size)
            )
        return transform
