"""Images with mask files, in folders of their own or side by side, or with a mask per class."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from mbaops.data.annotations import Annotation, ClassMasks, MaskFile, Unusable
from mbaops.data.class_files import ClassEntry
from mbaops.data.images import read_mask
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.names import Place, parse_name, parse_place, portable, split_named
from mbaops.data.layouts.pairing import Pairs, add_samples, main_images, pair
from mbaops.errors import InputError

KIND = "images and masks"
_VERSION_NAME = re.compile(
    r"(annotator|labell?er|rater|observer|expert|version|round|v)[ _-]?(\d+|[ _-].+)"
    r"|old|new|final|backup|corrected|\d(st|nd|rd)_manual",
    re.IGNORECASE,
)
_IMAGES_COMPARED, _SIDE_COMPARED = 8, 128
_LEAST_AGREEMENT = 0.5


def recognise(inventory: Inventory, is_multilabel: bool) -> Layout:
    """The layout may have no samples yet, as lists can pair files whose names differ."""
    masks = [entry for entry in inventory.labels if entry.is_image]
    if not inventory.options.masks:
        masks = [entry for entry in masks if not _numbers_segments(entry, inventory)]
    masks = _among_classes(masks)
    masks = [entry for entry in masks if not entry.is_by_product] or masks
    images = main_images(inventory)
    layout = Layout(KIND, inventory.root)
    by_class = _class_folders(images, masks)
    is_by_class = len(by_class) > (not is_multilabel) and not pair(images, masks, levels=2)
    found = _pair_each(images, by_class) if is_by_class else {}
    if any(found.values()):
        labels = _masks_of_classes(layout, images, found)
        if not is_multilabel and (alike := _versions(found)):
            first, second = (_folder_of(by_class[name][0], name) for name in alike)
            layout.doubts.append(
                f"{first} and {second} could be two versions of the same labels. Choose one, as in "
                f"--masks {first}, or pass --multilabel if each folder is a class"
            )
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


def _numbers_segments(mask: Entry, inventory: Inventory) -> bool:
    """The colours of COCO's panoptic masks stand for objects, which a JSON file describes."""
    folder = mask.path.parent
    return folder.name.startswith("panoptic") and folder.with_suffix(".json") in inventory.files


def _pair_each(images: list[Entry], by_class: dict[str, list[Entry]]) -> dict[str, Pairs]:
    """Each folder meets only the images of its names, as there may be a folder for each image."""
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.bare_stem].append(image)
    found = {}
    for name, masks in sorted(by_class.items()):
        stems = dict.fromkeys(mask.bare_stem for mask in masks)
        found[name] = pair([image for stem in stems for image in by_stem[stem]], masks)
    return found


def _among_classes(masks: list[Entry]) -> list[Entry]:
    """Beside masks/bottle/ and masks/cap/, masks/label/ is one more class, whatever its name."""
    inner: dict[tuple[str, ...], dict[str, Place]] = defaultdict(dict)
    for place in {mask.place for mask in masks}:
        for name in place.folders[len(place.source) :][:1]:
            if not parse_name(name).split:
                inner[place.source][name] = place

    def moved(mask: Entry) -> Entry:
        own, siblings = mask.place, inner.get(mask.place.source[:-1], {})
        if len(siblings) < 2 or own.source != own.folders:
            return mask
        keys = tuple((*key, own.folders[-1]) for key in own.keys[:2])
        place = replace(
            own, source=own.source[:-1], words=next(iter(siblings.values())).words, keys=(*keys, ())
        )
        return replace(mask, place=place)

    return list(map(moved, masks))


def _folder_of(mask: Entry, name: str) -> Path:
    return next((path for path in mask.path.parents if portable(path.name) == name), mask.path)


def _versions(found: dict[str, Pairs]) -> tuple[str, str] | None:
    """Two folders that are named as versions are, or whose masks mark mostly the same pixels."""
    names = list(found)
    if len(named := list(filter(_VERSION_NAME.fullmatch, names))) > 1:
        return named[0], named[1]
    holders = Counter(image for pairs in found.values() for image in pairs)
    shared = [image for image, count in holders.items() if count > 1]
    both, either = np.zeros((2, len(names), len(names)))
    for image in shared[:: max(1, len(shared) // _IMAGES_COMPARED)]:
        marks = {index: _marks(found[name].get(image)) for index, name in enumerate(names)}
        present = [index for index, marked in marks.items() if marked is not None]
        planes = np.array([marks[index] for index in present], np.float32).reshape(
            -1, _SIDE_COMPARED**2
        )
        common, areas = planes @ planes.T, planes.sum(1)
        both[np.ix_(present, present)] += common
        either[np.ix_(present, present)] += areas[:, None] + areas - common
    agreement = np.triu(both / either.clip(min=1), 1)
    first, second = divmod(int(agreement.argmax()), len(names))
    return (names[first], names[second]) if agreement.max() >= _LEAST_AGREEMENT else None


def _marks(mask: Entry | Unusable | None) -> np.ndarray | None:
    """A small square picture of where a mask is not 0. A damaged file is reported later."""
    with suppress(InputError):
        if isinstance(mask, Entry):
            marked = np.atleast_3d(read_mask(mask.path) != 0).max(2).view(np.uint8)
            return cv2.resize(marked, (_SIDE_COMPARED,) * 2, interpolation=cv2.INTER_NEAREST)
    return None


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
