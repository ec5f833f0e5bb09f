"""The classes of public data sets that ship without a class file, with their masks' values."""

from collections.abc import Iterable, Mapping

from mbaops.data.class_files import ClassEntry
from mbaops.models import labels
from mbaops.models.config import Color

_CITYSCAPES_RAW_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)


def _entries(classes: Mapping[str, Color], values: Iterable[int]) -> list[ClassEntry]:
    return [
        ClassEntry(name, value, color)
        for (name, color), value in zip(classes.items(), values, strict=True)
    ]


VOC = [*_entries(labels.VOC, range(21)), ClassEntry("void", 255, (224, 224, 192))]
CAMVID = [*_entries(labels.CAMVID, range(11)), ClassEntry("void", 11, (0, 0, 0))]
CITYSCAPES = _entries(labels.CITYSCAPES, _CITYSCAPES_RAW_IDS)
