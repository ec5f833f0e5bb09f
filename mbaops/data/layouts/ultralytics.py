"""A data set described by an Ultralytics YAML file, with masks or with polygons."""

from pathlib import Path
from typing import Any

from mbaops.data.annotations import Annotation, YoloPolygons
from mbaops.data.class_files import ClassEntry, entries_from_names, read_yaml
from mbaops.data.images import absolute, list_images
from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.layouts.pairing import FilesByStem, annotation_for, name_within, read_list
from mbaops.data.samples import Sample
from mbaops.errors import InputError


def recognise(path: Path) -> Layout | None:
    """`path` is the YAML file or its folder. The file's `download` script is never run."""
    if path.is_file():
        return _read(path, read_yaml(path)) if path.suffix.lower() in (".yaml", ".yml") else None
    # Another program's YAML file is no concern of ours, even if it is damaged.
    files = [file for file in sorted(path.glob("[!.]*.y*ml")) if b"names" in file.read_bytes()]
    contents = {file: read_yaml(file) for file in files}
    found = [file for file, content in contents.items() if _describes_data(content)]
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} describe a data set; pass one of them")
    return _read(found[0], contents[found[0]]) if found else None


def _describes_data(content: Any) -> bool:
    return isinstance(content, dict) and "names" in content and bool({"train", "val"} & {*content})


def _read(file: Path, content: Any) -> Layout:
    if not _describes_data(content):
        raise InputError(f"{file}: a data set's YAML has the keys names, and train or val")
    root = absolute(file.parent / str(content.get("path", "")).replace("\\", "/"))
    root = root if root.is_dir() else absolute(file.parent)
    images = {
        split: _images(file, root, content[split])
        for split in ("train", "val", "test")
        if content.get(split) not in (None, "", "null", "~")
    }
    everything = [image for paths in images.values() for image in paths]
    if not everything:
        raise InputError(f"{file}: its splits hold no images")
    layout = Layout("Ultralytics", root, {}, classes=entries_from_names(content["names"], file))
    has_masks = _beside(everything[0], "masks").parent.is_dir()
    if "masks_dir" in content or (has_masks and not any(map(_has_polygons, everything))):
        labels = _masks(everything, str(content.get("masks_dir", "masks")))
        layout.remap = _label_mapping(file, content.get("label_mapping"), layout.classes or [])
    else:
        labels = _polygons(everything, layout)
    for split, paths in images.items():
        layout.splits[split] = [Sample(name_within(root, p), p, labels[p]) for p in paths]
    return layout


def _images(file: Path, root: Path, sources: Any) -> list[Path]:
    images = []
    for source in sources if isinstance(sources, list) else [sources]:
        relative = str(source).replace("\\", "/")
        # Roboflow writes ../train/images for a folder that lies beside the YAML file.
        candidates = (root / relative.removeprefix("../"), root / relative)
        path = next((absolute(path) for path in candidates if path.exists()), None)
        if path is None:
            raise InputError(f"{file}: {root / relative} does not exist")
        if path.is_dir():
            images += list_images(path, recursive=True)
        else:
            images += [absolute(path.parent / entry) for entry in read_list(path)]
    return list(dict.fromkeys(images))


def _beside(image: Path, folder_name: str) -> Path:
    """The image's path with its last folder `images` replaced."""
    folder = next((parent for parent in image.parents if parent.name == "images"), None)
    return folder.parent / folder_name / image.relative_to(folder) if folder else image


def _polygon_file(image: Path) -> Path:
    return _beside(image, "labels").with_suffix(".txt")


def _has_polygons(image: Path) -> bool:
    return _polygon_file(image).is_file()


def _masks(images: list[Path], folder_name: str) -> dict[Path, Annotation]:
    by_folder: dict[Path, list[Path]] = {}
    for image in dict.fromkeys(images):
        by_folder.setdefault(image.parent, []).append(image)
    labels: dict[Path, Annotation] = {}
    for folder, paths in by_folder.items():
        place = _beside(paths[0], folder_name).parent
        if place == folder:
            raise InputError(f"{folder} is not in a folder named images, so it has no masks")
        indexed = FilesByStem(folder, paths)
        masks = FilesByStem(place, list_images(place) if place.is_dir() else [])
        for stem, files in indexed.files.items():
            labels |= dict.fromkeys(files, annotation_for(stem, indexed, [masks]))
    return labels


def _label_mapping(file: Path, mapping: Any, classes: list[ClassEntry]) -> dict[int, int] | None:
    if not mapping:
        return None
    indices = {str(index): index for index in range(len(classes))}
    targets = {"ignore_label": IGNORED, "255": IGNORED} | indices
    try:
        given = {int(value): targets[target] for value, target in mapping.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file}: label_mapping takes mask values to class ids or ignore_label ({error})"
        ) from error
    return {255: IGNORED} | {index: index for index in indices.values()} | given


def _polygons(images: list[Path], layout: Layout) -> dict[Path, Annotation]:
    """As in Ultralytics, the background follows several classes and precedes a single one."""
    unlabelled = [image for image in images if not _has_polygons(image)]
    if len(unlabelled) == len(images):
        raise InputError(f"found no masks, and no polygons such as {_polygon_file(images[0])}")
    if unlabelled:
        layout.notes.append(
            f"images without a label file count as background: {len(unlabelled)}, "
            f"such as {unlabelled[0]}"
        )
    names = [entry.name for entry in layout.classes or []]
    ids = list(range(len(names)))
    if "background" not in names:
        names, ids = (["background", *names], [1]) if ids == [0] else ([*names, "background"], ids)
    layout.classes = [ClassEntry(name, index) for index, name in enumerate(names)]
    background = names.index("background")
    return {image: YoloPolygons(_polygon_file(image), ids, background) for image in images}
