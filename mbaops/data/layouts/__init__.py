"""Recognising a data set from the way its files are laid out."""

import os
from collections import Counter
from collections.abc import Set
from pathlib import Path

from mbaops.data.annotations import MaskFile, Unusable
from mbaops.data.class_files import read_class_file
from mbaops.data.images import looks_like_mask
from mbaops.data.layouts import (
    cifar,
    class_folders,
    coco,
    folders,
    known_sets,
    labelme,
    ultralytics,
)
from mbaops.data.layouts.accounting import account
from mbaops.data.layouts.inventory import Inventory, given_path, take_inventory
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.layouts.lists import Lists
from mbaops.data.options import MAX_CLASSES, DataOptions
from mbaops.errors import InputError
from mbaops.models.config import Task

FLAGS = "name the folders with --images and --masks"
_FOLDERS_SHOWN = 6


def recognise(
    data: str | os.PathLike[str] | None,
    options: DataOptions,
    task: Task | None = None,
    kept: Set[str] = frozenset(),
) -> Layout:
    """The layout of a folder, a YAML file or an archive, or of the files that `options` name.

    `task` is that of the model, where there is one. The samples that `kept` names are never left
    out, as a resumed run uses them.
    """
    path = given_path(data) if data else None
    if path is None and not options.images:
        raise InputError(f"give a data set, or {FLAGS}")
    if path and not path.exists():
        raise InputError(f"{data} does not exist")
    layout: Layout | None
    if path and not path.is_dir():
        layout = _from_file(path, options)
        inventory = _inventory_of(layout, path, options)
    else:
        inventory = take_inventory(path, options)
        layout = _described(inventory)
    is_described = layout is not None
    if layout is None:
        layout = _from_folders(inventory, task)
    else:
        Lists(layout, inventory, pairs_masks=False).follow(is_own=False)
    _settle_splits(layout, options)
    for sample in layout.spare:
        if sample.name in kept:
            layout.add("train", sample)
    _apply_class_file(layout, options)
    account(layout, inventory, Lists(layout, inventory, pairs_masks=False), is_described)
    return layout


def _from_file(path: Path, options: DataOptions) -> Layout:
    if options.images or options.masks:
        raise InputError(f"with --images or --masks, the data is a folder, and {path} is a file")
    if path.suffix.lower() in ultralytics.SUFFIXES:
        return ultralytics.read(path, options)
    if layout := cifar.recognise(path):
        return layout
    if path.suffix.lower() in (".zip", ".7z", ".rar"):
        raise InputError(f"{path} is an archive; unpack it, and give the folder")
    raise InputError(f"{path} is no data set; give its folder, or {FLAGS}")


def _inventory_of(layout: Layout, file: Path, options: DataOptions) -> Inventory:
    """A YAML file may lie anywhere, so only a root that holds its images is searched."""
    images = [sample.image.parent for sample in layout.samples if isinstance(sample.image, Path)]
    if not images:
        return Inventory(file.parent, options, {}, [], [])
    common = Path(os.path.commonpath(images))
    is_near = layout.root in (common, *common.parents[:2])
    return take_inventory(layout.root if is_near else common, options)


def _described(inventory: Inventory) -> Layout | None:
    """The set that a YAML file or an archive in the folder describes."""
    options = inventory.options
    if options.images or options.masks or options.class_folders:
        return None
    if file := ultralytics.find_yaml(inventory):
        return ultralytics.read(file, options)
    return cifar.recognise(inventory.root)


def _from_folders(inventory: Inventory, task: Task | None) -> Layout:
    options = inventory.options
    if not options.class_folders:
        if layout := labelme.recognise_export(inventory):
            return _listed(layout, inventory)
        layout = _listed(folders.recognise(inventory, task == "multilabel"), inventory)
        if _has_masks(layout, task):
            if layout.task == "segmentation":
                layout.classes = inventory.read_classes(layout)
                known_sets.identify(layout)
            return layout
        for reader in (coco.recognise, labelme.recognise, ultralytics.recognise):
            if layout := reader(inventory):
                return _listed(layout, inventory)
    layout = None if options.masks else class_folders.recognise(inventory)
    if layout is None:
        raise InputError(_nothing_found(inventory))
    if layout.doubts and not options.class_folders and task != "classification":
        raise InputError(
            f"{_nothing_found(inventory)}. Its folders are not taken for classes, as "
            f"{layout.doubts[0]}; if they are classes, pass --class-folders"
        )
    layout.doubts.clear()
    return _listed(layout, inventory)


def _listed(layout: Layout, inventory: Inventory) -> Layout:
    Lists(layout, inventory, pairs_masks=layout.kind == folders.KIND).follow(is_own=True)
    return layout


def _has_masks(layout: Layout, task: Task | None) -> bool:
    """For a classifier, a folder named `mask` may well hold a class of photos."""
    labels = [sample.label for sample in layout.samples]
    if task == "classification":
        masks = [label.path for label in labels if isinstance(label, MaskFile)]
        return layout.task == "multilabel" or any(map(looks_like_mask, masks[:3]))
    return any(sample.files[1:] for sample in layout.samples + layout.spare)


def _nothing_found(inventory: Inventory) -> str:
    options = inventory.options
    if options.masks and inventory.images and inventory.labels:
        return (
            f"no file in {options.masks}, such as {inventory.labels[0].path.name}, holds labels "
            f"under the name of an image, such as {inventory.images[0].path.name}. Write * for "
            "what the names share, as in --masks 'gt/*_road.png', or pair them in a --train-list"
        )
    counts = Counter("/".join(e.place.folders[:2]) or "." for e in inventory.files.values())
    shown = [f"{count:,} in {folder}" for folder, count in counts.most_common(_FOLDERS_SHOWN)]
    return (
        f"found no images with labels in {inventory.root} (files: {', '.join(shown) or 'none'}). "
        f"Put them in images/ and masks/ under the same names, or {FLAGS}; docs/data.md lists "
        "the layouts"
    )


def _settle_splits(layout: Layout, options: DataOptions) -> None:
    """Leaves the splits train, val and test, or `UNSPLIT` in place of train."""
    splits = {split: samples for split, samples in layout.splits.items() if samples}
    if len(splits) == 1 and options.images and not layout.is_listed:
        splits = {UNSPLIT: layout.samples}  # whatever their folder is called, they were asked for
    if "dev" in splits and "val" in splits:
        layout.leave_out(splits.pop("dev"), "val is the validation split")
    if "dev" in splits:
        splits["val"] = splits.pop("dev")
    if "default" in splits:
        splits.setdefault("train" if len(splits) > 1 else UNSPLIT, []).extend(splits.pop("default"))
    if UNSPLIT in splits and "train" in splits:
        layout.leave_out(splits.pop(UNSPLIT), "they are in no split")
    test = splits.get("test", [])
    if test and len(splits) > 1 and all(isinstance(sample.label, Unusable) for sample in test):
        layout.leave_out(splits.pop("test"), "the test split has no labels")
    layout.splits = {s: splits[s] for s in (UNSPLIT, "train", "val", "test") if s in splits}
    if not layout.splits:
        raise InputError(f"{layout.root} holds no images")


def _apply_class_file(layout: Layout, options: DataOptions) -> None:
    """Readers of shapes have read --class-file already, or have no use for it."""
    if options.class_file:
        layout.sources.add(given_path(options.class_file))
        if layout.task != "segmentation" or layout.kind in ("COCO", "labelme export"):
            raise InputError(f"{layout.root} names its classes itself; leave out --class-file")
        if any(isinstance(sample.label, MaskFile) for sample in layout.samples):
            layout.classes, layout.remap = read_class_file(given_path(options.class_file)), None
    if len(layout.classes or []) > MAX_CLASSES:
        raise InputError(f"{layout.root} names more classes than the limit of {MAX_CLASSES}")
