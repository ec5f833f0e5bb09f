"""Classification data: a folder of images for each class."""

from pathlib import Path

from mbaops.data.class_files import ClassEntry
from mbaops.data.images import is_visible_folder, list_images
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.layouts.pairing import name_within, split_folders
from mbaops.data.samples import Sample


def recognise(root: Path) -> Layout | None:
    # A folder "train" that holds images, and no folders, is the class of trains.
    folders = {split: path for split, path in split_folders(root).items() if _classes_in(path)}
    if not folders and len(split_folders(root)) > 1:
        return None
    found = {split: _classes_in(path) for split, path in (folders or {UNSPLIT: root}).items()}
    names = sorted({name for classes in found.values() for name in classes})
    if len(names) < 2:
        return None
    splits = {
        split: [
            Sample(name_within(root, image), image, index)
            for index, name in enumerate(names)
            for image in classes.get(name, [])
        ]
        for split, classes in found.items()
    }
    return Layout("a folder per class", root, splits, "classification", [*map(ClassEntry, names)])


def _classes_in(folder: Path) -> dict[str, list[Path]]:
    inner = filter(is_visible_folder, folder.iterdir())
    images = {name_within(folder, path): list_images(path, recursive=True) for path in inner}
    return {name: paths for name, paths in images.items() if paths}
