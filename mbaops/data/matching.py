"""Matching a data set's classes to those of the model that is scored on it."""

import re
from collections.abc import Sequence

from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.scheme import LabelScheme, name_key
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig

_NUMBER = re.compile(r"(class_)?\d+")
_COLOR = re.compile(r"#[0-9a-f]{6}")


def in_order_of(model: ModelConfig, scheme: LabelScheme, layout: Layout) -> LabelScheme:
    """Classes match by name, by colour where that is their name, and by position without one."""
    ours, theirs = scheme.names, model.class_names
    order: Sequence[int | None] = range(len(ours))
    if _all(_COLOR, ours) or (_all(_COLOR, theirs) and not _all(_NUMBER, ours)):
        is_binary = len(ours) == len(theirs) == 2 and ours[0] == "#000000"
        order = order if is_binary else _positions(scheme.palette, model.palette)
    elif not _all(_NUMBER, ours) and not _all(_NUMBER, theirs):
        order = _positions([*map(name_key, ours)], [*map(name_key, theirs)])
    elif len(ours) > len(theirs):
        raise InputError(f"{layout.root} has {len(ours)} classes, and the model {len(theirs)}")
    unknown = [ours[i] for i, place in enumerate(order) if place is None and scheme.scored[i]]
    if unknown:
        spare = [name for index, name in enumerate(theirs) if index not in order]
        raise InputError(
            f"the model has no class {_some(unknown)} of {layout.root}"
            + f", and the data lacks the model's {_some(spare)}" * bool(spare)
            + ". If only the names differ, use the model's, in the data or in a --class-file"
        )
    classes = {code: i if i == IGNORED else order[i] or 0 for code, i in scheme.classes.items()}
    if _all(_NUMBER, theirs) and layout.classes:
        theirs = ours + theirs[len(ours) :]
    return LabelScheme(theirs, model.palette, classes, scheme.ignore)


def _all(form: re.Pattern[str], names: Sequence[str]) -> bool:
    return all(map(form.fullmatch, names))


def _positions(ours: Sequence[object], theirs: Sequence[object]) -> Sequence[int | None]:
    """A name that the model has twice is matched only where it stands in the same place."""
    return [
        index
        if key in theirs[index : index + 1]
        else theirs.index(key)
        if theirs.count(key) == 1
        else None
        for index, key in enumerate(ours)
    ]


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
