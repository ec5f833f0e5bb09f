"""labelme: a JSON file for each image, or the folder that it exports for each image."""

from contextlib import suppress
from pathlib import Path

from mbaops.data.annotations import (
    UNLABELLED,
    Annotation,
    LabelmeShapes,
    MaskFile,
    Unusable,
    read_labelme,
)
from mbaops.data.class_files import ClassEntry
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.names import name_within
from mbaops.data.layouts.pairing import add_samples, main_images, pair
from mbaops.data.samples import Sample
from mbaops.data.tables import read_text
from mbaops.errors import InputError

_BACKGROUND, _IGNORE = "_background_", "__ignore__"


def recognise_export(inventory: Inventory) -> Layout | None:
    """Each export numbers the labels that it happens to hold, so they are joined by name."""
    images = [entry for entry in inventory.files.values() if entry.path.name == "img.png"]
    lists = {image: image.path.with_name("label_names.txt") for image in images}
    names = {
        image: read_text(path).strip().splitlines()
        for image, path in lists.items()
        if path in inventory.files
    }
    if not names or inventory.options.masks:
        return None
    ids = _number([_BACKGROUND, *sorted({name for own in names.values() for name in own})])
    layout = Layout("labelme export", inventory.root, classes=_entries(ids))
    layout.sources = set(lists.values())
    for image in images:
        folder = image.path.parent
        drawn = folder.with_name(folder.name.removesuffix("_json") + ".json")
        layout.reasons[drawn] = "their exports are read"
        layout.reasons[folder / "label_viz.png"] = "they are previews"
        label: Annotation = Unusable(folder, "has no label_names.txt")
        if image in names:
            label = MaskFile(folder / "label.png", tuple(ids[name] for name in names[image]))
        layout.add(image.split, Sample(name_within(layout.root, folder), image.path, label))
    return layout


def recognise(inventory: Inventory) -> Layout | None:
    pairs = pair(main_images(inventory), inventory.labels_like(".json"))
    labels_in = {file: _labels_in(file.path) for file in pairs.values() if isinstance(file, Entry)}
    if all(labels is None for labels in labels_in.values()):
        return None
    ids: dict[str, int] = {}
    labels: dict[Entry, Annotation] = {
        image: LabelmeShapes(file.path, ids) if isinstance(file, Entry) else file
        for image, file in pairs.items()
    }
    layout = Layout("labelme", inventory.root)
    add_samples(layout, inventory, labels, lambda image: Unusable(image.path, "has no JSON"))
    if classes := inventory.read_classes(layout):
        names = [entry.name for entry in classes]
    else:
        names = sorted({name for labels in labels_in.values() for name in labels or ()})
    ids |= _number(names if names[:1] == ["background"] else [_BACKGROUND, *names])
    layout.classes = _entries(ids)
    return layout


def _labels_in(file: Path) -> set[str] | None:
    # A damaged file is reported with all the others, when its sample is read.
    with suppress(InputError):
        return {shape["label"] for shape in read_labelme(file)["shapes"]}
    return None


def _number(names: list[str]) -> dict[str, int]:
    classes = [name for name in dict.fromkeys(names) if name != _IGNORE]
    ids = {name: index for index, name in enumerate(classes)}
    return ids | {_IGNORE: max(UNLABELLED, len(classes))}


def _entries(ids: dict[str, int]) -> list[ClassEntry]:
    return [ClassEntry(name, value) for name, value in ids.items()]
