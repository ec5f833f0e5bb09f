"""Recognising a data set from the way its files are laid out."""

from pathlib import Path

from mbaops.data.annotations import Unusable
from mbaops.data.layouts import (
    cifar,
    cityscapes,
    class_folders,
    folders,
    labelme,
    ultralytics,
    voc,
)
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.pairing import split_folders, subfolders
from mbaops.errors import InputError

_FILE_READERS = (ultralytics.recognise, cifar.recognise)
_FOLDER_READERS = (
    *_FILE_READERS,
    cityscapes.recognise,
    voc.recognise,
    folders.recognise,
    labelme.recognise,
    class_folders.recognise,
)
_WRAPPING_FOLDERS = 3


def recognise(data: Path) -> Layout:
    """The layout of a folder, a YAML file or an archive."""
    if not data.exists():
        raise InputError(f"{data} does not exist")
    path = data
    for _ in range(_WRAPPING_FOLDERS):
        for reader in _FOLDER_READERS if path.is_dir() else _FILE_READERS:
            if layout := reader(path):
                return _without_empty_splits(layout)
        # Archives unpack into a folder of their own, such as VOCdevkit/VOC2012.
        inner = list(subfolders(path).values()) if path.is_dir() else []
        if len(inner) != 1 or split_folders(path):
            break
        path = inner[0]
    if data.suffix.lower() in (".zip", ".7z", ".rar"):
        raise InputError(f"{data} is an archive; unpack it, and give the folder")
    raise InputError(
        f"found no data set in {data}. Put images in images/ and masks of the same names in "
        "masks/, with or without train/ and val/; docs/data.md lists the other layouts"
    )


def _without_empty_splits(layout: Layout) -> Layout:
    test = layout.splits.get("test")
    if test and len(layout.splits) > 1 and all(isinstance(s.label, Unusable) for s in test):
        layout.notes.append("the test split has no labels, and is left out")
        del layout.splits["test"]
    layout.splits = {split: samples for split, samples in layout.splits.items() if samples}
    if not layout.splits:
        raise InputError(f"{layout.root} holds no images")
    return layout
