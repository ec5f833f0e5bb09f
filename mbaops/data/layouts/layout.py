"""What the files of a data set say about it, before any image is decoded."""

from dataclasses import dataclass, field
from pathlib import Path

from mbaops.data.class_files import ClassEntry
from mbaops.data.samples import Sample
from mbaops.models.config import Task

UNSPLIT = "all"
IGNORED = -100

_SPLIT_NAMES = {
    "train": ("train", "training", "trainset", "train_set"),
    "val": ("val", "valid", "validation", "dev", "valset", "val_set"),
    "test": ("test", "testing", "testset", "test_set"),
}


@dataclass
class Layout:
    """`splits` has the keys train, val and test, or `UNSPLIT` alone.

    `classes` is None where the set names none. `remap` takes mask values to class indices or
    `IGNORED`, in sets where that is not given by the classes' own values.
    """

    kind: str
    root: Path
    splits: dict[str, list[Sample]]
    task: Task = "segmentation"
    classes: list[ClassEntry] | None = None
    remap: dict[int, int] | None = None
    notes: list[str] = field(default_factory=list)


def split_named(name: str) -> str | None:
    """train, val or test for any of their usual spellings."""
    return next((split for split, names in _SPLIT_NAMES.items() if name.lower() in names), None)
