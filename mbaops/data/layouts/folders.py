"""Folders of images and of masks: plain ones, CamVid, ADE20K, and Roboflow's export."""

import re
from pathlib import Path

from mbaops.data.annotations import Annotation, ClassMasks, MaskFile, Unusable
from mbaops.data.class_files import ClassEntry, find_class_file, read_class_file
from mbaops.data.images import list_images
from mbaops.data.layouts import known_sets
from mbaops.data.layouts.layout import IGNORED, UNSPLIT, Layout, split_named
from mbaops.data.layouts.pairing import (
    FilesByStem,
    annotation_for,
    listed_samples,
    name_within,
    pair,
    split_folders,
    subfolders,
)
from mbaops.data.samples import Sample
from mbaops.errors import InputError

_IMAGE_WORDS = (
    *("images", "image", "imgs", "img", "img_dir", "jpegimages", "701_stillsraw_full"),
    *("photos", "pictures", "frames", "rgb", "inputs"),
)
_MASK_WORDS = (
    *("masks", "mask", "annotations", "annotation", "annot", "ann_dir", "ann", "labels", "label"),
    *("gt", "gts", "ground_truth", "groundtruth", "ground truth", "targets"),
    *("segmentations", "segmentation", "segs", "seg", "labeledapproved_full"),
)
_BESIDE_ITS_IMAGE = re.compile(r"[_.-](mask|label|gt|seg)$", re.IGNORECASE)
_CAMVID_SEQUENCE = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_")

Folders = dict[str, tuple[Path, Path]]


def recognise(root: Path) -> Layout | None:
    folders = _splits_inside(root) or _splits_outside(root) or _named_after_splits(root)
    layout = _from_folders(root, folders) if folders else _side_by_side(root)
    if layout is None or layout.task == "multilabel":
        return layout

    file_names = [Path(sample.name).name for split in layout.splits.values() for sample in split]
    places = [root, *split_folders(root).values(), *(masks for _, masks in folders.values())]
    class_file = find_class_file(places)
    if class_file:
        layout.classes = read_class_file(class_file)
        _check_copies_agree(class_file, layout.classes, places)
    is_ade20k = class_file is not None and class_file.name.lower() == "objectinfo150.txt"
    if is_ade20k or (not class_file and all(name.startswith("ADE_") for name in file_names)):
        layout.kind = "ADE20K"
        classes = layout.classes or [ClassEntry(str(value), value) for value in range(1, 151)]
        layout.classes = classes
        layout.remap = {0: IGNORED} | {index + 1: index for index in range(len(classes))}
    elif all(map(_CAMVID_SEQUENCE.match, file_names)):
        layout.kind = "CamVid"
        layout.classes = layout.classes or known_sets.CAMVID
    return layout


def _image_and_mask_folders(folder: Path) -> tuple[Path, Path] | None:
    inner = subfolders(folder)
    images = next((inner[word] for word in _IMAGE_WORDS if word in inner), None)
    candidates = (inner[word] for word in _MASK_WORDS if word in inner)
    masks = next((path for path in candidates if list_images(path, recursive=True)), None)
    return (images, masks) if images and masks else None


def _splits_inside(root: Path) -> Folders:
    """images/ and masks/, or images/train/ and masks/train/."""
    found = _image_and_mask_folders(root)
    if found is None:
        return {}
    images, masks = map(split_folders, found)
    if not images or (not masks and list_images(found[0])):
        return {UNSPLIT: found}
    return {split: (path, masks.get(split, found[1])) for split, path in images.items()}


def _splits_outside(root: Path) -> Folders:
    """train/images/ and train/masks/."""
    found = {split: _image_and_mask_folders(path) for split, path in split_folders(root).items()}
    if any(found.values()):
        _require_masks(root, [split for split, folders in found.items() if not folders])
    return {split: folders for split, folders in found.items() if folders}


def _named_after_splits(root: Path) -> Folders:
    """train/ or train_images/, beside trainannot/ or train_masks/."""
    inner, found, unpaired = subfolders(root), {}, []
    for name, images in inner.items():
        base = re.sub(rf"[_-]?({'|'.join(_IMAGE_WORDS)})$", "", name)
        split = UNSPLIT if base == "default" else split_named(base)
        candidates = (base + joint + word for word in _MASK_WORDS for joint in ("", "_", "-"))
        masks = next((inner[candidate] for candidate in candidates if candidate in inner), None)
        if split and masks:
            found[split] = (images, masks)
        elif split:
            unpaired.append(split)
    if found:
        _require_masks(root, unpaired)
    return found


def _require_masks(root: Path, splits_without: list[str]) -> None:
    for split in splits_without:
        if split != "test":
            raise InputError(f"{root}: the {split} split has no folder of masks")


def _from_folders(root: Path, folders: Folders) -> Layout | None:
    layout = Layout("image and mask folders", root, {})
    if rest := _images_in_no_split(root, folders):
        layout.notes.append(f"images in no split are left out: {len(rest)}, such as {rest[0]}")
    indexed = {split: tuple(map(FilesByStem, both)) for split, both in folders.items()}
    class_names = sorted({name for both in indexed.values() for name in _class_folders(*both)})
    lists = _split_lists(root) if UNSPLIT in folders and not class_names else {}
    for split, (images, masks) in indexed.items():
        if class_names:
            layout.splits[split] = _multilabel_samples(root, images, masks.folder, class_names)
        elif lists:
            layout.splits = _listed_splits(root, lists, images, masks, layout.notes)
        else:
            layout.splits[split] = pair(root, images, masks, layout.notes)
    if class_names:
        layout.kind, layout.task = "a folder of masks for each class", "multilabel"
        layout.classes = [ClassEntry(name) for name in class_names]
        labels = [sample.label for samples in layout.splits.values() for sample in samples]
        if gaps := sum(
            label.paths.count(None) for label in labels if isinstance(label, ClassMasks)
        ):
            layout.notes.append(
                f"a class without a mask for an image counts as absent: {gaps} times"
            )
    return layout if any(layout.splits.values()) else None


def _images_in_no_split(root: Path, folders: Folders) -> list[Path]:
    """Those beside images/train/, and those in a dev/ whose place val/ has taken."""
    if UNSPLIT in folders:
        return []
    chosen = split_folders(root).values()
    places = [path for name, path in subfolders(root).items() if split_named(name)]
    pairs = [_image_and_mask_folders(path) for path in (root, *places) if path not in chosen]
    used = {images.resolve() for images, _ in folders.values()}
    return [
        path
        for images, _ in filter(None, pairs)
        for path in list_images(images, True, skipped=used)
    ]


def _split_lists(root: Path) -> dict[str, Path]:
    inner = subfolders(root)
    places = [root, *(inner[name] for name in ("splits", "lists", "imagesets") if name in inner)]
    files = [path for place in places for path in sorted(place.iterdir())]

    def lists(suffix: str) -> dict[str, Path]:
        found = (path for path in files if path.suffix.lower() == suffix)
        return {split: path for path in found if (split := split_named(path.stem))}

    # A train.csv without a val.csv is more often a table of annotations than a split.
    return lists(".txt") or (lists(".csv") if "val" in lists(".csv") else {})


def _listed_splits(
    root: Path, lists: dict[str, Path], images: FilesByStem, masks: FilesByStem, notes: list[str]
) -> dict[str, list[Sample]]:
    """Without a list for training, the images that no other list names are its share."""
    splits = {split: listed_samples(root, [path], images, [masks]) for split, path in lists.items()}
    listed = {sample.name for samples in splits.values() for sample in samples}
    rest = [sample for sample in pair(root, images, masks, []) if sample.name not in listed]
    if rest and "train" in splits:
        notes.append(f"images in no list are left out: {len(rest)}, such as {rest[0].name}")
    return {"train": rest} | splits


def _class_folders(images: FilesByStem, masks: FilesByStem) -> list[str]:
    """The mask folder's subfolders, if they do not merely mirror those of the images."""
    if any(map(masks.masks_for, images.files)):
        return []
    inner = subfolders(masks.folder).values()
    return [path.name for path in inner if not split_named(path.name) or len(inner) > 3]


def _multilabel_samples(
    root: Path, images: FilesByStem, folder: Path, class_names: list[str]
) -> list[Sample]:
    places = [folder / name for name in class_names]
    masks = [FilesByStem(place, None if place.is_dir() else []) for place in places]
    samples = []
    for stem, (image, *_) in images.files.items():
        present = [annotation_for(stem, images, [m]) if m.masks_for(stem) else None for m in masks]
        faults = [label for label in present if isinstance(label, Unusable)]
        label: Annotation
        if faults or not any(present):
            label = faults[0] if faults else Unusable(image, f"has no mask in {folder}")
        else:
            label = ClassMasks(tuple(m.path if isinstance(m, MaskFile) else None for m in present))
        samples.append(Sample(name_within(root, image), image, label))
    return samples


def _side_by_side(root: Path) -> Layout | None:
    """x.jpg beside x_mask.png."""
    layout = Layout("images beside their masks", root, {})
    has_masks = False
    for split, folder in (split_folders(root) or {UNSPLIT: root}).items():
        files = list_images(folder)
        masks = [path for path in files if _BESIDE_ITS_IMAGE.search(path.stem)]
        images = FilesByStem(folder, sorted(set(files) - set(masks)))
        layout.splits[split] = pair(root, images, FilesByStem(folder, masks), layout.notes)
        has_masks |= bool(masks and images.files)
    return layout if has_masks else None


def _check_copies_agree(first: Path, classes: list[ClassEntry], places: list[Path]) -> None:
    for copy in (place / first.name for place in places):
        if copy.is_file() and read_class_file(copy) != classes:
            raise InputError(f"{first} and {copy} list different classes")
