"""Binary models with a single logit, on masks of a background and one class.

Such masks are read as for a model of two classes, and the background is dropped last of all.
"""

from dataclasses import replace

from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.matching import is_numbered
from mbaops.data.scheme import LabelScheme
from mbaops.models.config import ModelConfig


def with_background(model: ModelConfig, layout: Layout) -> ModelConfig:
    """A model of one logit as one of two classes, if the labels are masks. Others stay the same."""
    if model.num_outputs != 1 or layout.task != "segmentation":
        return model
    background = model.data_record.get("background", "background")
    if layout.classes and len(layout.classes) == 2:
        background = layout.classes[0].name
    names = ("0", "1") if is_numbered(model.class_names) else (background, *model.class_names)
    return replace(model, num_outputs=2, class_names=names, palette=((0, 0, 0), *model.palette))


def without_background(scheme: LabelScheme) -> LabelScheme:
    """The background gets the index past the one class, so that it is a 0 in that class's plane."""
    return replace(
        scheme, names=scheme.names[1:], palette=scheme.palette[1:], classes=swapped(scheme)
    )


def swapped(scheme: LabelScheme) -> dict[int, int]:
    """The scheme's table with the indices 0 and 1 exchanged."""
    return {
        code: index if index == IGNORED else 1 - index for code, index in scheme.classes.items()
    }
