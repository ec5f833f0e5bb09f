"""`mbaops check`: every problem of a data set, and a look at what training would see."""

import os
import tempfile
from pathlib import Path

import numpy as np

from mbaops.atomic import require_absent
from mbaops.data.augment import augment
from mbaops.data.dataset import Dataset, open_for_training
from mbaops.data.options import Augmentation, DataOptions
from mbaops.errors import InputError
from mbaops.evaluation.pictures import Sheet, as_mask

_SAMPLES = 12


def check(
    data: str | os.PathLike[str] | None = None,
    options: DataOptions | None = None,
    augmentation: Augmentation | None = None,
    *,
    images: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    multilabel: bool = False,
    sheet: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> tuple[Dataset, Path | None]:
    """The data set with its `problems` and `notes`, and where its sheet of samples was drawn.

    The sheet goes to `sheet`, or else to a new temporary folder, if there are no problems.
    """
    path = None if sheet is None else Path(sheet)
    if path and path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise InputError(f"the sheet is a .jpg or .png file, got {path}")
    require_absent([path] if path else [], overwrite)
    options = (options or DataOptions()).with_folders(images, masks)
    dataset = open_for_training(
        data, options, multilabel=multilabel, with_test=True, progress=progress
    )
    if dataset.problems:
        return dataset, None
    path = path or Path(tempfile.mkdtemp(prefix="mbaops-check-")) / "samples.jpg"
    draw_samples(dataset, augmentation or Augmentation(), path)
    return dataset, path


def draw_samples(dataset: Dataset, augmentation: Augmentation, path: Path) -> None:
    """Augmented samples of the first split under their labels."""
    split, samples = next(iter(dataset.splits.items()))
    size = dataset.crop_size(augmentation.crop, split)
    if not dataset.can_mirror:
        augmentation = augmentation.without_mirrors()
    random = np.random.default_rng(0)
    classifies = dataset.task == "classification"
    titles, across = (("image",), 4) if classifies else (("image", "labels"), 3)
    sheet = Sheet(dataset.scheme, titles, across)
    for index in np.resize(random.permutation(len(samples)), _SAMPLES):
        sample = samples[index]
        image, labels = dataset.load_resized(sample)
        image, dense = augment(
            image,
            None if classifies else labels,
            size,
            augmentation,
            random,
            **dataset.band_statistics,
        )
        if dense is None:
            sheet.add([sample.name, f"label: {dataset.scheme.names[labels.item()]}"], image)
        else:
            sheet.add([sample.name], image, as_mask(dense))
    sheet.save(path, follow=True)
