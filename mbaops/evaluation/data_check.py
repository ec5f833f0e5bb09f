"""`mbaops check`: every problem of a data set, and a look at what training would see."""

import os
import tempfile
from pathlib import Path

import numpy as np

from mbaops.atomic import require_absent
from mbaops.data.crops import Crops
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
    draw_samples(Crops(dataset, augmentation or Augmentation()), path)
    return dataset, path


def draw_samples(crops: Crops, path: Path) -> None:
    """Augmented samples under their labels."""
    scheme, classifies = crops.dataset.scheme, crops.dataset.task == "classification"
    titles, across = (("image",), 4) if classifies else (("image", "labels"), 3)
    sheet = Sheet(scheme, titles, across)
    order = np.resize(np.random.default_rng(0).permutation(len(crops.samples)), _SAMPLES)
    for place, index in enumerate(order.tolist()):
        sample, image, labels = crops.draw(index, 0, place)
        if classifies:
            sheet.add([sample.name, f"label: {scheme.names[labels.item()]}"], image)
        else:
            sheet.add([sample.name], image, as_mask(labels))
    sheet.save(path, follow=True)
