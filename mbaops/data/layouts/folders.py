"""Images with mask files, in folders of their own or side by side, or with a mask per class."""

from collections import defaultdict
from dataclasses import replace

from mbaops.data.annotations import Annotation, ClassMasks, MaskFile, Unusable
from mbaops.data.class_files import ClassEntry
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.names import parse_name, parse_place, split_named
from mbaops.data.layouts.pairing import Pairs, add_samples, main_images, pair

KIND = "images and masks"


def recognise(inventory: Inventory, is_multilabel: bool) -> Layout:
    """The layout may have no samples yet, as lists can pair files whose names differ."""
    masks = [entry for entry in inventory.labels if entry.is_image]
    masks = [entry for entry in masks if not entry.is_by_product] or masks
    images = main_images(inventory)
    layout = Layout(KIND, inventory.root)
    by_class = _class_folders(images, masks)
    if len(by_class) > (not is_multilabel) and not pair(images, masks, levels=2):
        found = {name: pair(images, by_class[name]) for name in sorted(by_class)}
        labels = _masks_of_classes(layout, images, found)
    else:
        labels = {image: _annotation(found) for image, found in pair(images, masks).items()}
    add_samples(layout, inventory, labels, lambda image: Unusable(image.path, "has no mask"))
    return layout


def _annotation(found: Entry | Unusable) -> Annotation:
    return MaskFile(found.path) if isinstance(found, Entry) else found


def _class_folders(images: list[Entry], masks: list[Entry]) -> dict[str, list[Entry]]:
    """The masks by their subfolder, each as it would be without that."""
    splits = {image.split for image in images} - {None}
    by_class = defaultdict(list)
    for mask in masks:
        folders = mask.place.folders
        inner = range(len(mask.place.source), len(folders))
        at = next((i for i in inner if parse_name(folders[i]).split not in splits), None)
        if at is not None:
            place = parse_place(folders[:at] + folders[at + 1 :], bool(splits))
            split = mask.split if splits else None
            by_class[folders[at]].append(replace(mask, place=place, split=split))
    # A folder "train" is the class of trains only among other classes.
    return {} if all(map(split_named, by_class)) else by_class


def _masks_of_classes(
    layout: Layout, images: list[Entry], found: dict[str, Pairs]
) -> dict[Entry, Annotation]:
    layout.kind, layout.task = "a folder of masks for each class", "multilabel"
    layout.classes = [ClassEntry(name) for name in found]
    labels: dict[Entry, Annotation] = {}
    gaps = 0
    for image in images:
        masks = [pairs.get(image) for pairs in found.values()]
        if faults := [mask for mask in masks if isinstance(mask, Unusable)]:
            labels[image] = faults[0]
        elif any(masks):
            labels[image] = ClassMasks(tuple(mask.path if mask else None for mask in masks))
            gaps += masks.count(None)
    if gaps:
        layout.notes.append(f"a class without a mask for an image counts as absent: {gaps} times")
    return labels
