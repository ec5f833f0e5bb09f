"""labelme: JSON files beside the images, or the folder that it exports for each image."""

from contextlib import suppress
from pathlib import Path

from mbaops.data.annotations import (
    UNLABELLED,
    Annotation,
    LabelmeShapes,
    MaskFile,
    Unusable,
    read_labelme,
)
from mbaops.data.class_files import ClassEntry, find_class_file, read_class_file
from mbaops.data.images import list_images
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.layouts.pairing import name_within, split_folders, subfolders
from mbaops.data.samples import Sample
from mbaops.data.tables import read_text
from mbaops.errors import InputError

_BACKGROUND, _IGNORE = "_background_", "__ignore__"


def recognise(root: Path) -> Layout | None:
    folders = split_folders(root) or {UNSPLIT: root}
    return _exported_folders(root, folders) or _json_files(root, folders)


def _exported_folders(root: Path, folders: dict[str, Path]) -> Layout | None:
    """Each export numbers the labels that it happens to hold, so they are joined by name."""
    exports = {
        split: [path for path in subfolders(folder).values() if (path / "img.png").is_file()]
        for split, folder in folders.items()
    }
    names = {
        path: read_text(path / "label_names.txt").strip().splitlines()
        for paths in exports.values()
        for path in paths
        if (path / "label_names.txt").is_file()
    }
    if not names:
        return None
    ids = _number([_BACKGROUND, *sorted({name for own in names.values() for name in own})])

    def sample(path: Path) -> Sample:
        label: Annotation = Unusable(path, "has no label_names.txt")
        if path in names:
            label = MaskFile(path / "label.png", [ids[name] for name in names[path]])
        return Sample(name_within(root, path), path / "img.png", label)

    splits = {split: list(map(sample, paths)) for split, paths in exports.items()}
    return Layout("labelme export", root, splits, classes=_entries(ids))


def _json_files(root: Path, folders: dict[str, Path]) -> Layout | None:
    images = {split: list_images(folder) for split, folder in folders.items()}
    files = {path: path.with_suffix(".json") for paths in images.values() for path in paths}
    files = {path: file for path, file in files.items() if file.is_file()}
    if not files:
        return None
    if class_file := find_class_file([root]):
        names = [entry.name for entry in read_class_file(class_file)]
    else:
        names = sorted({name for file in files.values() for name in _labels_in(file)})
    ids = _number(names if names[:1] == ["background"] else [_BACKGROUND, *names])

    def sample(path: Path) -> Sample:
        label = LabelmeShapes(files[path], ids) if path in files else Unusable(path, "has no JSON")
        return Sample(name_within(root, path), path, label)

    splits = {split: list(map(sample, paths)) for split, paths in images.items()}
    return Layout("labelme", root, splits, classes=_entries(ids))


def _labels_in(file: Path) -> list[str]:
    # A damaged file is reported with all the others, when its sample is read.
    with suppress(InputError):
        return [shape["label"] for shape in read_labelme(file)["shapes"]]
    return []


def _number(names: list[str]) -> dict[str, int]:
    classes = [name for name in dict.fromkeys(names) if name != _IGNORE]
    ids = {name: index for index, name in enumerate(classes)}
    return ids | {_IGNORE: max(UNLABELLED, len(classes))}


def _entries(ids: dict[str, int]) -> list[ClassEntry]:
    return [ClassEntry(name, value) for name, value in ids.items()]
