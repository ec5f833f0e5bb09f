"""PASCAL VOC with or without SBD, and the exports of CVAT and labelme that copy its layout."""

import re
from pathlib import Path

from mbaops.data.class_files import find_class_file, read_class_file
from mbaops.data.images import list_images
from mbaops.data.layouts import known_sets
from mbaops.data.layouts.layout import UNSPLIT, Layout, split_named
from mbaops.data.layouts.pairing import FilesByStem, listed_samples, pair, subfolders

_MASK_FOLDERS = ("segmentationclass", "segmentationclasspng", "segmentationclassaug")
_AUGMENTED_LISTS = ("aug", "trainaug", "train_aug")


def recognise(root: Path) -> Layout | None:
    inner = subfolders(root)
    folders = [inner[name] for name in _MASK_FOLDERS if name in inner]
    masks = [FilesByStem(folder) for folder in folders if list_images(folder, recursive=True)]
    if "jpegimages" not in inner or not masks:
        return None
    images = FilesByStem(inner["jpegimages"])
    layout = Layout("VOC", root, {})
    for split, lists in _lists(root, "segmentationclassaug" in inner, layout.notes).items():
        layout.splits[split] = listed_samples(root, lists, images, masks)
    if not layout.splits:
        layout.splits[UNSPLIT] = pair(root, images, masks[0], layout.notes)

    if class_file := find_class_file([root]):
        layout.classes = read_class_file(class_file)
    elif root.name == "VOC2007" or all(re.fullmatch(r"20\d\d_\d{6}", s) for s in images.files):
        layout.classes = known_sets.VOC
    return layout


def _lists(root: Path, has_sbd: bool, notes: list[str]) -> dict[str, list[Path]]:
    places = [root / "ImageSets" / "Segmentation", root / "ImageSets" / "SegmentationAug"]
    files = [path for place in places for path in sorted(place.glob("[!.]*.[tT][xX][tT]"))]
    augmented = [path for path in files if path.stem.lower() in _AUGMENTED_LISTS]
    augmented += [path for name in _AUGMENTED_LISTS if (path := root / f"{name}.txt").is_file()]
    lists: dict[str, list[Path]] = {}
    for path in files:
        if split := split_named(path.stem):
            lists.setdefault(split, []).append(path)
    others = [path for path in files if not split_named(path.stem) and path not in augmented]
    if others and "train" not in lists:
        lists["train" if lists else UNSPLIT] = others
    if augmented and has_sbd:
        lists.setdefault(UNSPLIT if UNSPLIT in lists else "train", []).extend(augmented)
    elif augmented:
        notes.append(f"{augmented[0]} is not used, as there is no folder SegmentationClassAug")
    return lists
