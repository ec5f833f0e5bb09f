"""Matching a data set's classes to those of the model that is scored on it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.scheme import LabelScheme, name_key
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig

_NUMBER = re.compile(r"(class_)?\d+")
_COLOR = re.compile(r"#[0-9a-f]{6}")


def class_positions(model: ModelConfig, scheme: LabelScheme) -> list[int | None]:
    """The model's index of each class, or None where it lacks one.

    Classes match by name, by colour where that is their name, and by position without a name.
    """
    ours, theirs = scheme.names, model.class_names
    by_name = _positions([*map(name_key, ours)], [*map(name_key, theirs)])
    by_position = [index if index < len(theirs) else None for index in range(len(ours))]
    # The folders that a classifier learnt from are names, even if they are numbers.
    if None not in by_name or (model.task == "classification" and model.data_record):
        return by_name
    if _all(_COLOR, ours) or (_all(_COLOR, theirs) and not is_numbered(ours)):
        is_binary = len(ours) == len(theirs) == 2 and ours[0] == "#000000"
        return by_position if is_binary else _positions(scheme.palette, model.palette)
    return by_position if is_numbered(ours) or is_numbered(theirs) else by_name


def is_numbered(names: Sequence[str]) -> bool:
    """Whether these are no real names, but only numbers."""
    return _all(_NUMBER, names)


def in_order_of(
    model: ModelConfig, scheme: LabelScheme, layout: Layout, seen: Iterable[int]
) -> LabelScheme:
    """The scheme with the model's class indices. A class that the model lacks is refused.

    labelme's classes are gathered from all files, so only those of the codes `seen` count there.
    """
    if layout.kind == "labelme":
        scheme = replace(
            scheme, classes={c: scheme.classes[c] for c in seen if c in scheme.classes}
        )
    ours, theirs = scheme.names, model.class_names
    order = class_positions(model, scheme)
    unknown = [ours[i] for i, place in enumerate(order) if place is None and scheme.scored[i]]
    if unknown:
        spare = [name for index, name in enumerate(theirs) if index not in order]
        raise InputError(
            f"the model has no class {_some(unknown)} of {layout.root}"
            + f", and the data lacks the model's {_some(spare)}" * bool(spare)
            + ". If only the names differ, use the model's, in the data or in a --class-file"
        )
    classes = {code: i if i == IGNORED else order[i] or 0 for code, i in scheme.classes.items()}
    if is_numbered(theirs) and layout.classes and order == [*range(len(ours))]:
        theirs = ours + theirs[len(ours) :]
    return LabelScheme(theirs, model.palette, classes, scheme.ignore)


def _all(form: re.Pattern[str], names: Sequence[str]) -> bool:
    return all(map(form.fullmatch, names))


def _positions(ours: Sequence[object], theirs: Sequence[object]) -> list[int | None]:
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
