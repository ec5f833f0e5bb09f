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
from mbaops.evaluation.pictures import painted, save_sheet

_SHEET_COLUMNS, _SHEET_ROWS = 4, 3


def check(
    data: str | os.PathLike[str] | None = None,
    options: DataOptions | None = None,
    augmentation: Augmentation | None = None,
    *,
    images: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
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
    dataset = open_for_training(data, options, with_test=True, progress=progress)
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
    pictures = []
    for index in np.resize(random.permutation(len(samples)), _SHEET_COLUMNS * _SHEET_ROWS):
        image, labels = dataset.load(samples[index])
        dense = None if dataset.task == "classification" else labels
        crop = augment(image, dense, size, augmentation, random)
        pictures.append(painted(*crop, dataset.scheme.palette))
    save_sheet(pictures, _SHEET_COLUMNS, path, follow=True)
