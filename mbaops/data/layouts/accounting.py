"""The one check that every file of a data set is either used or reported."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from mbaops.data.annotations import read_labelme, read_yolo
from mbaops.data.images import looks_like_mask
from mbaops.data.layouts.coco import is_coco
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.layouts.lists import Lists
from mbaops.data.layouts.names import bare_stem, parse_name, split_named
from mbaops.data.options import MAX_CLASSES
from mbaops.data.rasters import MASK_BAND_SUFFIX
from mbaops.data.tables import first_few, read_text
from mbaops.errors import InputError

# Other forms of the labels of VOC and of Cityscapes.
_SAME_LABELS = re.compile(r"SegmentationClass(Aug|PNG)|_labelTrainIds|gtCoarse", re.IGNORECASE)
_SPLIT_WORDS = {"split", "splits", "fold", "folds"}
_SPLIT_FLAGS = "name the lists with --train-list and --val-list, or pass --no-lists"
_LARGEST_SPLIT_FILE = 32 * 2**20
_MOST_GROUPS = 8
_NAMES_SHOWN = 3


def account(layout: Layout, inventory: Inventory, lists: Lists, is_described: bool) -> None:
    """Notes the files that `layout` does not use, and doubts those that it perhaps should.

    Nothing is in doubt where a file of the set `is_described` it, as a YAML file does.
    """
    used = layout.sources | {path for sample in layout.samples for path in sample.files}
    used |= {
        path
        for path in inventory.files
        if path.suffix == MASK_BAND_SUFFIX and path.with_suffix("") in used
    }
    images = [s.files[0] for s in layout.spare if s.files[0] in layout.reasons]
    stems = {
        inventory.files[path].bare_stem for path in (*used, *images) if path in inventory.files
    }
    groups: dict[str, dict[object, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    unexplained: dict[object, list[Entry]] = defaultdict(list)
    for path, entry in inventory.files.items():
        if path in used:
            continue
        key = _kind(entry), entry.place.source or entry.place.folders[:1], entry.role == "mask"
        reason = layout.reasons.get(path)
        if reason is None:
            unexplained[
                key, entry.ending if entry.role == "mask" else entry.place.folders[:2]
            ].append(entry)
        groups[reason or _reason(entry, stems)][key].append(entry)

    layout.notes += inventory.notes
    for reason, by_folder in groups.items():
        found = list(by_folder.values())
        if len(found) > _MOST_GROUPS:
            found = [[entry for entries in found for entry in entries]]
        layout.notes += [f"left out, as {reason}: {_describe(entries)}" for entries in found]
    if is_described:
        return
    options = inventory.options
    layout.doubts += _possible_labels(layout, inventory, list(unexplained.values()), stems)
    if options.lists and not (options.train_list or options.val_list):
        unused = [entry for entries in unexplained.values() for entry in entries]
        for path in _possible_splits(layout, lists, unused, stems):
            layout.doubts.append(f"{path} could say which images are held out; {_SPLIT_FLAGS}")


def _kind(entry: Entry) -> str:
    if entry.is_image:
        return "mask" if entry.role == "mask" else "image"
    return f"{entry.path.suffix.lower()} file".strip()


def _reason(entry: Entry, stems: set[str]) -> str:
    if entry.bare_stem in stems:
        return "other files of their names are read"
    if entry.is_image:
        return "they have no image" if entry.role == "mask" else "they have no labels"
    is_list = parse_name(entry.stem).split or entry.stem == "trainval"
    return "the splits are not taken from them" if is_list else "the layout has no place for them"


def _describe(entries: list[Entry]) -> str:
    kinds = set(map(_kind, entries))
    kind = kinds.pop() if len(kinds) == 1 else "file"
    folder = Path(os.path.commonpath([entry.path.parent for entry in entries]))
    names = [str(entry.path.relative_to(folder)) for entry in entries[: _NAMES_SHOWN + 1]]
    shown = first_few(names, _NAMES_SHOWN)
    return f"{len(entries):,} {kind}{'s' * (len(entries) > 1)} in {folder} ({shown})"


def _possible_labels(
    layout: Layout, inventory: Inventory, groups: list[list[Entry]], stems: set[str]
) -> list[str]:
    """A doubt for each group of unused labels that is named or numbered as the images are."""
    samples, files = layout.samples, inventory.files
    labels = [path for sample in samples for path in sample.files[1:]]
    sources = {(files[path].place.source, _kind(files[path])) for path in labels if path in files}
    folders = {path.parent for path in labels}
    targets = {folder.resolve() for folder in folders}
    unlabelled = Counter(s.files[0].parent for s in layout.spare if len(s.files) == 1)
    counts = {len(samples), *map(len, layout.splits.values()), *unlabelled.values()} - {1}
    asked = set(inventory.labels if inventory.options.masks else files.values())

    def could_be_labels(entries: list[Entry]) -> bool:
        first = entries[0]
        is_link = first.path.parent not in folders and first.path.parent.resolve() in targets
        if is_link or first.is_by_product or _SAME_LABELS.search(str(first.path)):
            return False
        named = [entry for entry in entries if entry.bare_stem in stems]
        is_numerous = len(entries) in counts or len(entries) > len(samples)
        is_among_labels = (first.place.source, _kind(first)) in sources
        if 2 * len(named) >= len(entries) or (is_numerous and not is_among_labels):
            return any(map(_holds_labels, (named or entries)[:_NAMES_SHOWN]))
        return any(is_coco(entry.path) for entry in entries)

    rivals = ([entry for entry in entries if entry in asked] for entries in groups if labels)
    return [
        f"{_describe(entries)} could be the labels as well as {labels[0]}; say which with "
        "--masks, a folder or a pattern such as 'masks/*.png'"
        for entries in rivals
        if entries and could_be_labels(entries)
    ]


def _holds_labels(entry: Entry) -> bool:
    try:
        match entry.path.suffix.lower():
            case ".json":
                return is_coco(entry.path) or bool(read_labelme(entry.path))
            case ".txt":
                return any(len(corners) > 2 for _, corners in read_yolo(entry.path, MAX_CLASSES))
    except InputError:
        return False
    return entry.is_image and looks_like_mask(entry.path)


def _possible_splits(
    layout: Layout, lists: Lists, unused: list[Entry], stems: set[str]
) -> list[Path]:
    """The unused files that seem to hold out images which would be trained on."""
    trained_on = {s.name for split in ("train", UNSPLIT) for s in layout.splits.get(split, [])}
    has_held_out = bool(layout.splits.keys() & {"val", "test"})
    trained_on -= {s.name for split in ("val", "test") for s in layout.splits.get(split, [])}
    candidates, found = set(lists.candidates()), []
    for entry in unused:
        name = parse_name(entry.path.stem)
        words = {*name.words, *(w for f in entry.place.folders for w in parse_name(f).words)}
        is_about_splits = not _SPLIT_WORDS.isdisjoint(words)
        if entry.path in candidates and (name.split in ("val", "dev", "test") or not has_held_out):
            rows = lists.rows_if_list(entry.path)
            listed = {row.sample.name for row in rows} & trained_on
            is_list = is_about_splits or name.split in ("val", "dev", "test")
            is_list |= all(row.is_bare for row in rows)
            is_part = listed and (listed != trained_on or has_held_out)
            if (is_list and is_part) or (listed and lists.has_folds(entry.path)):
                found.append(entry.path)
        elif not (has_held_out or entry.is_image or entry.bare_stem in stems) and (
            is_about_splits or _names_held_out_images(entry.path, stems)
        ):
            found.append(entry.path)
    return found


def _names_held_out_images(path: Path, stems: set[str]) -> bool:
    """Whether a JSON or YAML file names some of the images, and a split that is held out."""
    with suppress(InputError):
        if path.suffix.lower() in (".json", ".yaml", ".yml"):
            # A bare number is more often a setting or a score than an image's name.
            texts = set(re.findall(r"[\w.-]+['\"]?", read_text(path, _LARGEST_SPLIT_FILE)))
            texts = {text.rstrip("'\"") for text in texts if not text.isdigit()}
            if "file_name" in texts:  # a COCO file is a doubt about the labels
                return False
            splits = {parse_name(path.stem).split, *map(split_named, texts)}
            names = map(bare_stem, texts)
            return bool(splits & {"val", "dev", "test"}) and not stems.isdisjoint(names)
    return False
