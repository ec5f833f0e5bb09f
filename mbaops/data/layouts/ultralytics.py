"""YOLO sets: one that an Ultralytics YAML file describes, or folders of images and polygons."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from mbaops.data.annotations import Annotation, MaskFile, Unusable, YoloPolygons, read_yolo
from mbaops.data.class_files import ClassEntry, entries_from_names, read_class_file, read_yaml
from mbaops.data.images import IMAGE_SUFFIXES, absolute, list_images
from mbaops.data.layouts.inventory import Entry, Inventory, given_path
from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.layouts.names import name_within, parse_name, split_named, without_mask_ending
from mbaops.data.layouts.pairing import add_samples, main_images, pair
from mbaops.data.options import MAX_CLASSES, DataOptions
from mbaops.data.samples import Sample
from mbaops.data.tables import read_lines
from mbaops.errors import InputError

SUFFIXES = (".yaml", ".yml")
_NULL = (None, "", "null", "Null", "NULL", "None", "~")
_KEYS = (re.compile(rb"\b(names|nc)\W*:"), re.compile(rb"(?i)\b(train|val)\w*\W*:"))


def find_yaml(inventory: Inventory) -> Path | None:
    """The outermost YAML file that describes a data set."""
    # Another program's YAML file is no concern of ours, even if it is damaged.
    files = [path for path in inventory.files if path.suffix.lower() in SUFFIXES and path.is_file()]
    files = [path for path in files if all(key.search(path.read_bytes()) for key in _KEYS)]
    found = [path for path in files if _describes_data(read_yaml(path))]
    found = [path for path in found if len(path.parts) == min(len(p.parts) for p in found)]
    found = [path for path in found if path.stem == path.parent.name] or found
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} describe a data set; pass one of them")
    return found[0] if found else None


def read(file: Path, options: DataOptions) -> Layout:
    """The set that a YAML file describes. The file's `download` script is never run."""
    content = read_yaml(file)
    if not _describes_data(content):
        raise InputError(f"{file}: a data set's YAML has the keys names or nc, and train or val")
    content = {key: value for key, value in content.items() if value not in _NULL}
    if "kpt_shape" in content:
        raise InputError(f"{file}: its labels are key points, which cannot train a segmenter")
    given = str(content.get("path", "")).replace("\\", "/")
    # Ultralytics also looks in the working folder, and in a folder datasets beside the project.
    places = [file.parent, Path(), file.parent / "datasets", file.parent.parent / "datasets"]
    bases = [*(place / Path(given).expanduser() for place in places if given), file.parent]
    roots = [absolute(base) for base in bases if base.is_dir()]
    layout = Layout("Ultralytics", roots[0], sources={file}, classes=_classes(file, content))
    images = {
        split: _images(layout, file, roots, split, sources)
        for split, sources in _splits(content).items()
    }
    everything = [image for paths in images.values() for image in paths]
    if not everything:
        raise InputError(f"{file}: its splits hold no images")
    files = {image: _beside(image, "labels").with_suffix(".txt") for image in everything}
    has_masks = _beside(everything[0], "masks") != everything[0]
    has_masks &= _beside(everything[0], "masks").parent.is_dir()
    if "masks_dir" in content or (has_masks and not _has_polygons(list(files.values()))):
        labels = _masks(everything, str(content.get("masks_dir", "masks")))
        layout.remap = _label_mapping(file, content.get("label_mapping"), layout.classes or [])
    else:
        if options.class_file:
            layout.classes = read_class_file(given_path(options.class_file))
        if len(images) > 1 and not any(files[image].is_file() for image in images.get("test", [])):
            layout.reasons |= dict.fromkeys(images.pop("test", []), "the test split has no labels")
            files = {image: files[image] for paths in images.values() for image in paths}
        labels = _polygons(layout, files)
    for split, paths in images.items():
        layout.splits[split] = [Sample(name_within(layout.root, p), p, labels[p]) for p in paths]
    return layout


def recognise(inventory: Inventory) -> Layout | None:
    """Polygons without a YAML file, as Label Studio exports them."""
    pairs = pair(main_images(inventory), inventory.labels_like(".txt"))
    files = {image: file.path for image, file in pairs.items() if isinstance(file, Entry)}
    shapes = [value for path in files.values() for value, _ in _shapes(path)]
    if not shapes:
        return None
    # The classes are known only once the samples are, so these stand in for the labels.
    stand_ins = {image: MaskFile(files.get(image, image.path)) for image in inventory.images}
    layout = Layout("YOLO polygons", inventory.root)
    add_samples(
        layout, inventory, {image: stand_ins[image] for image in pairs}, stand_ins.__getitem__
    )
    layout.classes = inventory.read_classes(layout) or _numbered(max(shapes) + 1)
    by_path = {image.path: files.get(image, image.path.with_suffix(".txt")) for image in stand_ins}
    labels = _polygons(layout, {s.files[0]: by_path[s.files[0]] for s in layout.samples})
    labels |= {image.path: file for image, file in pairs.items() if isinstance(file, Unusable)}
    for samples in layout.splits.values():
        samples[:] = [Sample(s.name, s.image, labels[s.files[0]]) for s in samples]
    return layout


def _describes_data(content: Any) -> bool:
    return isinstance(content, dict) and bool(content.keys() & {"names", "nc"} and _splits(content))


def _splits(content: dict[str, Any]) -> dict[str, str | list[Any]]:
    """The folders or lists of each split. CVAT writes its subsets' names, such as Validation."""
    splits: dict[str, str | list[Any]] = {}
    for key, value in sorted(content.items(), key=lambda item: split_named(item[0]) != item[0]):
        if (
            (split := split_named(key))
            and isinstance(value, str | list)
            and value not in (*_NULL, [])
        ):
            splits.setdefault(split, value)
    return splits


def _classes(file: Path, content: dict[str, Any]) -> list[ClassEntry]:
    if "names" in content:
        return entries_from_names(content["names"], file)
    with suppress(KeyError, TypeError, ValueError):
        if float(content["nc"]) in range(1, MAX_CLASSES):
            return _numbered(int(float(content["nc"])))
    raise InputError(f"{file}: needs names, or the number of classes as nc")


def _numbered(count: int) -> list[ClassEntry]:
    return [ClassEntry(f"class_{index}") for index in range(min(count, MAX_CLASSES + 1))]


def _images(layout: Layout, file: Path, roots: list[Path], split: str, sources: Any) -> list[Path]:
    images = []
    for source in map(str, sources if isinstance(sources, list) else [sources]):
        path = _locate(source, roots)
        if path is None and split == "test":
            layout.notes.append(f"there is no test split, as {source} does not exist")
        elif path is None:
            raise InputError(f"{file}: {roots[0] / source} does not exist")
        elif path.is_dir():
            images += list_images(path, recursive=True)
        else:
            layout.sources.add(path)
            lines = [line.strip('",; \t') for line in read_lines(path)]
            named = [line for line in lines if PurePosixPath(line).suffix.lower() in IMAGE_SUFFIXES]
            if skipped := len(lines) - len(named):
                layout.notes.append(f"lines of {path} that name no image are skipped: {skipped}")
            for line in named:
                images.append(_locate(line, [path.parent, *roots]) or absolute(path.parent / line))
    return list(dict.fromkeys(images))


def _locate(text: str, roots: list[Path]) -> Path | None:
    """Exports start their paths with folders that are not there: ../, data/ or the set's name."""
    parts = PurePosixPath(text.replace("\\", "/")).parts
    tails = [parts[1:]] if parts[:1] == ("..",) else []
    for start in range(max(len(parts), 1)):
        tails.append(parts[start:])
        if parts and parse_name(parts[start]).split and parse_name(parts[start]).is_plain:
            break  # without its split's folder, the path could lead into another split
    paths = (absolute(root.joinpath(*tail)) for tail in tails for root in roots)
    return next((path for path in paths if path.exists()), None)


def _beside(image: Path, folder_name: str) -> Path:
    """The image's path with its last folder `images` replaced."""
    folder = next((parent for parent in image.parents if parent.name == "images"), None)
    return absolute(folder.parent / folder_name / image.relative_to(folder)) if folder else image


def _shapes(path: Path) -> list[tuple[int, Any]]:
    # A damaged file is reported with all the others, when its sample is read.
    with suppress(InputError):
        return read_yolo(path, MAX_CLASSES)
    return []


def _has_polygons(files: list[Path]) -> bool:
    return any(len(corners) > 2 for path in files for _, corners in _shapes(path))


def _masks(images: list[Path], folder_name: str) -> dict[Path, Annotation]:
    masks: dict[Path, dict[str, list[Path]]] = {}
    labels: dict[Path, Annotation] = {}
    for image in images:
        place = _beside(image, folder_name).parent
        if place == image.parent:
            raise InputError(f"{place} is not in a folder named images, so it has no masks")
        if place not in masks:
            masks[place] = defaultdict(list)
            for path in list_images(place) if place.is_dir() else []:
                for stem in {path.stem, without_mask_ending(path.stem)}:
                    masks[place][stem].append(path)
        found = sorted(masks[place][image.stem], key=lambda p: (len(p.stem), p.suffix != ".png"))
        labels[image] = MaskFile(found[0]) if found else Unusable(image, f"has no mask in {place}")
    return labels


def _label_mapping(file: Path, mapping: Any, classes: list[ClassEntry]) -> dict[int, int] | None:
    if not mapping:
        return None
    if len(classes) == 1:
        classes[:] = [ClassEntry("background"), ClassEntry(classes[0].name)]
    indices = {str(index): index for index in range(len(classes))}
    targets = dict.fromkeys(("ignore_label", "255", *_NULL), IGNORED) | indices
    try:
        given = {int(value): targets[target] for value, target in mapping.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file}: label_mapping takes mask values to class ids or ignore_label ({error})"
        ) from error
    return {255: IGNORED} | {index: index for index in indices.values()} | given


def _polygons(layout: Layout, files: dict[Path, Path]) -> dict[Path, Annotation]:
    """As in Ultralytics, the background follows several classes and precedes a single one."""
    unlabelled = [image for image, path in files.items() if not path.is_file()]
    example = next(iter(files.values()))
    if len(unlabelled) == len(files):
        raise InputError(f"found no masks, and no polygons such as {example}")
    if unlabelled:
        layout.notes.append(
            f"images without a label file count as background: {len(unlabelled)}, "
            f"such as {unlabelled[0]}"
        )
    is_box = [len(corners) == 2 for path in files.values() for _, corners in _shapes(path)]
    if is_box and all(is_box):
        raise InputError(f"{example.parent} holds only boxes, which cannot train a segmenter")
    if any(is_box):
        layout.notes.append(f"objects that have only a box are left unlabelled: {sum(is_box)}")
    names = [entry.name for entry in layout.classes or []]
    ids = list(range(len(names)))
    if "background" not in names:
        names, ids = (["background", *names], [1]) if ids == [0] else ([*names, "background"], ids)
    layout.classes = [ClassEntry(name, index) for index, name in enumerate(names)]
    background = names.index("background")
    return {image: YoloPolygons(path, ids, background) for image, path in files.items()}
