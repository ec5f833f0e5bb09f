"""COCO JSON files, as the official set has them and as Roboflow, CVAT and labelme export them."""

import json
import mmap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mbaops.data.annotations import CocoShapes, Unusable
from mbaops.data.class_files import ClassEntry
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.lookup import Lookup
from mbaops.data.layouts.names import name_within, parse_name
from mbaops.data.samples import Sample
from mbaops.data.scheme import name_key
from mbaops.data.tables import read_text
from mbaops.errors import InputError
from mbaops.extras import require

MAX_BYTES = 2**30
# The official set has these files beside its instances.
_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic")


@dataclass(frozen=True)
class _Content:
    """`names` are the categories in the order of their ids, and `shapes` go by the image's id."""

    images: list[tuple[Any, str, tuple[int, int] | None]]
    names: list[str]
    shapes: dict[Any, list[tuple[str, Any]]]
    boxes: int


def is_coco(path: Path) -> bool:
    """Whether this is a JSON file with COCO's keys for outlines. It is not parsed."""
    return _has_keys(path, "annotations", "categories", "file_name", "segmentation")


def recognise(inventory: Inventory) -> Layout | None:
    others = [e for e in inventory.labels_like(".json") if e.stem not in inventory.image_stems]
    files = [file for file in others if _has_keys(file.path, "annotations", "file_name")]
    if not files:
        return None
    layout = Layout("COCO", inventory.root)
    layout.reasons = {
        file.path: "they hold no outlines" for file in files if not is_coco(file.path)
    }
    if any(file.stem.startswith("instances") for file in files):
        paths = (entry.path for entry in inventory.labels)
        rest = (
            p
            for p in paths
            if (p if p.suffix == ".json" else p.parent).name.startswith(_OTHER_TASKS)
        )
        layout.reasons |= dict.fromkeys(rest, "the labels are the instances")
    contents = {file: _read(file.path) for file in files if file.path not in layout.reasons}
    if not any(sum(map(len, c.shapes.values())) > c.boxes for c in contents.values()):
        raise InputError(
            f"{files[0].path} has no outlines, and boxes cannot train a segmenter; export it as "
            "COCO segmentation, or name a folder of masks of classes with --masks"
        )
    require("train", "pycocotools")

    names = list(dict.fromkeys(name for content in contents.values() for name in content.names))
    background = next((name for name in names if name_key(name) == "background"), "background")
    ids = {name: index for index, name in enumerate(dict.fromkeys([background, *names]))}
    layout.classes = [ClassEntry(name, index) for name, index in ids.items()]
    lookup = Lookup(inventory, inventory.images)
    seen: set[tuple[str | None, str]] = set()
    for file, content in contents.items():
        split = parse_name(file.stem).split or file.split
        found = [_sample(layout, lookup, file, split, content, row, ids) for row in content.images]
        # Another file for the same images stays unused, and is then reported as a doubt.
        if not (keys := {(own, sample.name) for own, sample in found}) & seen:
            seen |= keys
            layout.sources.add(file.path)
            for own, sample in found:
                layout.add(own, sample)
    if boxes := sum(content.boxes for content in contents.values()):
        layout.notes.append(f"objects that have only a box are left unlabelled: {boxes}")
    layout.reasons |= {e.path: "no COCO file lists them" for e in inventory.images if e.role}
    return layout


def _sample(
    layout: Layout,
    lookup: Lookup,
    file: Entry,
    split: str | None,
    content: _Content,
    row: tuple[Any, str, tuple[int, int] | None],
    ids: dict[str, int],
) -> tuple[str | None, Sample]:
    image_id, name, size = row
    found = lookup.find(name, file, split)
    if len(found) > 1:  # CVAT keeps the images of instances_day.json in a folder day
        subset = file.stem.removeprefix("instances_")
        found = [image for image in found if subset in image.place.folders] or found
    if len(found) != 1:
        fault = "fits several files" if found else "is not among the images; see --images"
        return split, Sample(name, file.path, Unusable(file.path, f"lists {name!r}, which {fault}"))
    shapes = [(ids[category], shape) for category, shape in content.shapes.get(image_id, [])]
    label, (image,) = CocoShapes(file.path, name, size, shapes), found
    return split or image.split, Sample(name_within(layout.root, image.path), image.path, label)


def _has_keys(path: Path, *keys: str) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(f'"{key}"'.encode()) >= 0 for key in keys)


def _read(path: Path) -> _Content:
    try:
        content = json.loads(read_text(path, MAX_BYTES))
        categories = sorted(content["categories"], key=lambda category: int(category["id"]))
        names = {str(category["id"]): str(category["name"]) for category in categories}
        images = [(str(i["id"]), str(i["file_name"]), _size(i)) for i in content["images"]]
        known = {image_id for image_id, *_ in images}
        if len(known) < len(images):
            raise ValueError("two images have the same id")
        shapes, boxes = defaultdict(list), 0
        for annotation in content["annotations"]:
            image_id, category = str(annotation["image_id"]), str(annotation["category_id"])
            if image_id not in known or category not in names:
                raise ValueError(f"the image {image_id} or the category {category} is not listed")
            shape = _shape(annotation)
            boxes += isinstance(shape, tuple)
            shapes[image_id].append((names[category], shape))
    except InputError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a valid COCO file ({error!r})") from error
    # Roboflow lists the group of all categories as one more, which no object has.
    used = {name for own in shapes.values() for name, _ in own}
    groups = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    return _Content(
        images, [n for n in names.values() if n in used or n not in groups], shapes, boxes
    )


def _size(image: dict[str, Any]) -> tuple[int, int] | None:
    sides = int(image.get("height") or 0), int(image.get("width") or 0)
    return sides if all(sides) else None


def _shape(annotation: dict[str, Any]) -> Any:
    """As `CocoShapes` takes it. Arrays need a quarter of the memory of lists."""
    outline = annotation.get("segmentation")
    if not outline:
        return tuple(map(float, annotation["bbox"]))
    if isinstance(outline, dict):
        return outline
    parts = outline if isinstance(outline[0], list) else [outline]
    return [np.array(part, np.float64).ravel() for part in parts]
