"""Public data sets whose classes, or whose way of numbering them, no file of theirs gives."""

import re
from collections.abc import Iterable, Mapping

from mbaops.data import codes
from mbaops.data.class_files import ClassEntry
from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.survey import Survey
from mbaops.models import labels
from mbaops.models.config import Color, ModelConfig

_CITYSCAPES_RAW_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CAMVID_NAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_")
_VOC_NAME = re.compile(r"20\d\d_\d{6}\.")


def _entries(classes: Mapping[str, Color], values: Iterable[int]) -> list[ClassEntry]:
    return [
        ClassEntry(name, value, color)
        for (name, color), value in zip(classes.items(), values, strict=True)
    ]


VOC = [*_entries(labels.VOC, range(21)), ClassEntry("void", 255, (224, 224, 192))]
CAMVID = [*_entries(labels.CAMVID, range(11)), ClassEntry("void", 11, (0, 0, 0))]
CITYSCAPES = _entries(labels.CITYSCAPES, _CITYSCAPES_RAW_IDS)


def identify(layout: Layout) -> None:
    """Gives a layout of images and masks the name and the classes of the set that it is."""
    samples = layout.samples
    images = [sample.name.rpartition("/")[2] for sample in samples]
    masks = [path for sample in samples for path in sample.files[1:]]
    sources = {path.name.lower() for path in layout.sources}
    guess = None
    if masks and all(re.search(r"_gt(Fine|Coarse)_label", path.name) for path in masks):
        # CVAT exports its own labels under Cityscapes' file names.
        if "label_colors.txt" not in sources:
            _as_cityscapes(layout, is_raw=masks[0].stem.endswith("_labelIds"))
    elif "objectinfo150.txt" in sources or (
        not layout.classes and all(name.startswith("ADE_") for name in images)
    ):
        layout.kind, guess = "ADE20K", [ClassEntry(str(value), value) for value in range(1, 151)]
        count = len(layout.classes or guess)
        layout.remap = {0: IGNORED} | {index + 1: index for index in range(count)}
    elif all(map(_CAMVID_NAME.match, images)):
        layout.kind, guess = "CamVid", CAMVID
    elif any(part.lower().startswith("segmentationclass") for p in masks[:1] for part in p.parts):
        layout.kind = "VOC"
        if layout.root.name == "VOC2007" or all(map(_VOC_NAME.match, images)):
            guess = VOC
    if guess and not layout.classes:
        layout.classes, layout.is_guessed = guess, True


def forget_wrong_guess(layout: Layout, survey: Survey, model: ModelConfig | None) -> bool:
    """Drops the guessed classes if the masks are the user's own, and says whether it did.

    Such masks hold other values than the set's, or only the first few ids.
    """
    entries = layout.classes or []
    names = tuple(entry.name for entry in entries if entry.name != "void")
    if not layout.is_guessed or (model and model.data_record and model.class_names == names):
        return False
    seen = {code & 255 if codes.is_grey(code) else code for code in survey.holders} - {0, 255}
    known = {entry.value for entry in entries} | {
        codes.color_code(e.color) for e in entries if e.color
    }
    known |= {entry.color[0] for entry in entries if entry.color and len(set(entry.color)) == 1}
    are_first_ids = max(seen, default=0) < 4 or max(seen) == len(seen) < len(names) - 1
    if (seen <= known or len(seen & known) > len(names) / 2) and not are_first_ids:
        return False
    layout.kind, layout.classes, layout.remap = (
        f"{layout.kind}'s images with other masks",
        None,
        None,
    )
    return True


def _as_cityscapes(layout: Layout, is_raw: bool) -> None:
    layout.kind, layout.classes = f"Cityscapes ({'raw' if is_raw else 'train'} ids)", CITYSCAPES
    values = _CITYSCAPES_RAW_IDS if is_raw else range(len(CITYSCAPES))
    layout.remap = dict.fromkeys([*range(34 if is_raw else 0), 255], IGNORED)
    layout.remap |= {value: index for index, value in enumerate(values)}
