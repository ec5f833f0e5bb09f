"""Classification data: a folder of images for each class."""

import re
from collections import defaultdict

from mbaops.data.class_files import ClassEntry
from mbaops.data.images import looks_like_mask
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.names import name_within, parse_name, split_named
from mbaops.data.samples import Sample


def recognise(inventory: Inventory) -> Layout | None:
    """The layout's `doubts` say why the folders might be something else than classes."""
    files = [entry for entry in inventory.files.values() if entry.is_image]
    images = inventory.images if inventory.options.images else files
    # A folder "train" that holds images, and no folders, is the class of trains.
    has_splits = any(_split_of(e) and len(e.place.folders) > 1 for e in images)
    by_class: dict[str, list[Entry]] = defaultdict(list)
    for entry in images:
        if len(entry.place.folders) > has_splits and (_split_of(entry) or not has_splits):
            by_class[entry.place.folders[has_splits]].append(entry)
    names = sorted(by_class)
    if len(names) < 2:
        return None
    layout = Layout("a folder per class", inventory.root, task="classification")
    layout.classes = [ClassEntry(name) for name in names]
    for index, name in enumerate(names):
        for entry in by_class[name]:
            sample = Sample(name_within(layout.root, entry.path), entry.path, index)
            inner = next(filter(None, map(split_named, entry.place.folders[1:])), None)
            layout.add(_split_of(entry) if has_splits else inner, sample)
    layout.reasons = {entry.path: "they are in no class's folder" for entry in images}
    if doubt := _doubt(inventory, by_class, has_splits):
        layout.doubts.append(doubt)
    return layout


def _has_run_lengths(entry: Entry) -> bool:
    """Whether this is a table of masks, as Kaggle's competitions have."""
    if entry.path.suffix.lower() != ".csv" or not entry.path.is_file():
        return False
    with entry.path.open("rb") as file:
        return bool(re.search(rb"(?i)encoded_?pixels|rle|segmentation", file.readline(1000)))


def _split_of(entry: Entry) -> str | None:
    is_outermost = entry.place.folders and parse_name(entry.place.folders[0]).split
    return entry.split if is_outermost else None


def _doubt(inventory: Inventory, by_class: dict[str, list[Entry]], has_splits: bool) -> str | None:
    entries = [entry for entries in by_class.values() for entry in entries]
    for folder in sorted({f for entry in entries for f in entry.place.folders[has_splits:]}):
        name = parse_name(folder)
        if name.is_plain and (name.role or name.split in ("val", "test")):
            return f"the folder {folder} is not named as a class would be"
    # The first and the last file of each folder.
    ends = ({e.place.folders: e.path for e in order} for order in (entries[::-1], entries))
    probes = [path for by_folder in ends for path in by_folder.values()]
    masks = list(filter(looks_like_mask, probes))
    if len(probes) / 3 <= len(masks) < len(probes):
        return f"{masks[0]} looks like a mask"
    others = [entry for entry in inventory.files.values() if not entry.is_image]
    stems = {entry.stem for entry in entries}
    if found := [e for e in others if e.stem in stems or e.role == "mask" or _has_run_lengths(e)]:
        return f"{found[0].path} may hold labels"
    return None
