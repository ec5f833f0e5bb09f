"""A data set that has been recognised, split and checked, for training or for scoring a model."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mbaops.data import codes
from mbaops.data.annotations import UNLABELLED
from mbaops.data.class_files import ClassEntry, read_class_file
from mbaops.data.deduction import USUAL_IGNORE, Deduction
from mbaops.data.images import to_rgb
from mbaops.data.layouts import recognise
from mbaops.data.layouts.layout import IGNORED, Layout, split_named
from mbaops.data.options import MAX_CLASSES, DataOptions
from mbaops.data.samples import Reader, Sample
from mbaops.data.scheme import LabelScheme
from mbaops.data.splits import Splits, for_scoring, for_training
from mbaops.data.survey import Survey, take_survey
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig, Task

_PROBLEMS_SHOWN = 100
_LARGEST_DEFAULT_CROP = {"segmentation": 512, "multilabel": 512, "classification": 64}


@dataclass(frozen=True)
class Dataset:
    """`held_out` holds the validation images, where the data did not come with any.

    `has_own_classes` says that the user's options took the place of the classes that the set names.
    """

    layout: Layout
    options: DataOptions
    task: Task
    splits: Splits
    held_out: list[Sample]
    scheme: LabelScheme
    survey: Survey
    notes: list[str]
    problems: list[str]
    read: Reader
    has_own_classes: bool = False

    def load(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The image, and labels in which `IGNORED` marks what is left out.

        They are (H, W) class indices, (H, W, classes) of 0 and 1 for the multi-label task,
        or (1, 1) for classification.
        """
        bands, values = self.read(sample, self.options.exif)
        image = to_rgb(bands)
        if self.layout.task == "multilabel":
            labels = np.full((*values.shape[:2], len(self.scheme.names)), IGNORED, np.int8)
            planes = np.where(values == UNLABELLED, np.int8(IGNORED), values.view(np.int8))
            labels[..., list(self.scheme.classes.values())] = planes
            return image, labels
        labels = self.scheme.encode(values, sample.label_source)
        if self.task == "multilabel":
            planes = (labels[..., None] == np.arange(len(self.scheme.names))).view(np.int8)
            planes[labels == IGNORED] = IGNORED
            return image, planes
        return image, labels

    def class_counts(self, split: str) -> np.ndarray:
        """Labelled pixels of each class, or images for classification."""
        counts = np.zeros(len(self.scheme.names), np.int64)
        for code, pixels in self.survey.pixels[split].items():
            if (index := self.scheme.classes.get(code, IGNORED)) != IGNORED:
                counts[index] += pixels
        return counts

    def class_shares(self, split: str) -> np.ndarray:
        """Each class's share of the labelled pixels or images."""
        counts = self.class_counts(split)
        total = self.pixels(split) if self.layout.task == "multilabel" else counts.sum()
        return counts / max(total, 1)

    def pixels(self, split: str) -> int:
        return sum(height * width * n for (height, width), n in self.survey.sizes[split].items())

    def crop_size(self, crop: int | None, split: str = "train") -> tuple[int, int]:
        """`crop` a side, or else the median size of the images, up to `_LARGEST_DEFAULT_CROP`."""
        if crop is not None:
            return crop, crop
        sides = np.median(list(self.survey.sizes[split].elements()), axis=0)
        height, width = (min(int(side), _LARGEST_DEFAULT_CROP[self.task]) for side in sides)
        return height, width

    def record(self) -> dict[str, Any]:
        """What a model keeps, so that scoring it later reads the data in the same way."""
        return {
            "codes": {codes.to_text(code): index for code, index in self.scheme.classes.items()},
            "ignore": self.options.ignore,
            "saw_255": bool(self.survey.holders_of(USUAL_IGNORE)),
            "exif": self.options.exif,
            "own_classes": self.has_own_classes,
            "held_out": sorted(sample.fingerprint for sample in self.held_out),
        }

    def require_usable(self) -> None:
        """Raises one error that lists the problems."""
        if self.problems:
            lines = [f"the data in {self.layout.root} cannot be used:"]
            lines += [f"  {problem}" for problem in self.problems[:_PROBLEMS_SHOWN]]
            if (hidden := len(self.problems) - _PROBLEMS_SHOWN) > 0:
                lines.append(f"  and {hidden} more, which `mbaops check` lists")
            raise InputError("\n".join(lines))


def open_for_training(
    data: str | os.PathLike[str],
    options: DataOptions,
    *,
    multilabel: bool = False,
    with_test: bool = False,
    read: Reader = Sample.read,
    progress: bool = False,
) -> Dataset:
    """Reads and checks the train and val splits. Faults in single files become `problems`."""
    layout = _layout(data, options)
    notes = list(layout.notes)
    splits, is_drawn = for_training(layout.splits, options, notes)
    if not with_test:
        splits.pop("test", None)
    survey = take_survey(splits, layout.task, options.exif, read, progress)
    deduction = Deduction(layout, options, survey)
    scheme = deduction.scheme()
    task = "multilabel" if multilabel and layout.task == "segmentation" else layout.task
    held_out = splits["val"] if is_drawn else []
    notes += survey.notes + deduction.notes
    problems = survey.problems + deduction.problems
    is_own = options.class_file is not None or deduction.dropped_names
    dataset = Dataset(
        layout, options, task, splits, held_out, scheme, survey, notes, problems, read, is_own
    )
    if not problems:
        _check_there_is_something_to_learn(dataset)
    return dataset


def open_for_scoring(
    data: str | os.PathLike[str],
    split: str,
    model: ModelConfig,
    options: DataOptions,
    *,
    progress: bool = False,
) -> Dataset:
    """Reads and checks one split, whose labels become the class indices of `model`."""
    record = model.metadata.get("data", {})
    layout = _layout(data, options)
    require_task(layout, model.task, model.architecture)
    notes = list(layout.notes)
    split = split_named(split) or split
    split_notes: list[str] = []
    splits = for_scoring(layout.splits, set(record.get("held_out", ())), options, split_notes)
    if split not in splits:
        raise InputError(f"{layout.root} has no split {split!r}; choose from: {', '.join(splits)}")
    notes += split_notes if split == "val" else []
    splits = {split: splits[split]}

    trained_with = _scheme_of_training(model, layout, options)
    if options.exif == "auto":
        options = replace(options, exif=record.get("exif", "auto"))
    if options.ignore is None:
        is_unusual = not (record or layout.classes) and model.ignore_index != USUAL_IGNORE
        options = replace(
            options, ignore=model.ignore_index if is_unusual else record.get("ignore")
        )
    if not layout.classes:
        options = replace(options, classes=options.classes or model.num_classes)
    survey = take_survey(splits, layout.task, options.exif, Sample.read, progress)
    if _is_white_a_class(model, survey, options):
        trained_with = None
    deduction = Deduction(layout, options, survey)
    scheme = _in_order_of(model, deduction.scheme(trained_with), layout, notes)
    notes += deduction.notes
    problems = survey.problems + deduction.problems
    return Dataset(
        layout, options, model.task, splits, [], scheme, survey, notes, problems, Sample.read
    )


def require_task(layout: Layout, task: Task, architecture: str) -> None:
    """Refuses data whose labels are not of the kind that the model predicts."""
    if layout.task != task and (layout.task, task) != ("segmentation", "multilabel"):
        raise InputError(
            f"{layout.root} is laid out as {layout.kind}, which is {layout.task} data, but "
            f"{architecture} here does {task}. docs/data.md lists the layouts of each task"
        )


def _layout(data: str | os.PathLike[str], options: DataOptions) -> Layout:
    layout = recognise(Path(data).expanduser())
    if options.class_file is not None:
        if layout.task != "segmentation" or layout.kind.startswith("labelme"):
            raise InputError(f"{layout.root} names its classes itself; leave out --class-file")
        layout.classes, layout.remap = read_class_file(Path(options.class_file)), None
    if len(layout.classes or []) > MAX_CLASSES:
        raise InputError(f"{layout.root} names more classes than the limit of {MAX_CLASSES}")
    return layout


def _check_there_is_something_to_learn(dataset: Dataset) -> None:
    root, names, scored = dataset.layout.root, dataset.scheme.names, dataset.scheme.scored
    if scored.sum() < 2 and dataset.layout.task != "multilabel":
        dataset.problems.append(
            f"{root}: has only one class. The background counts as a class, so a binary task has "
            "two; see --classes and --ignore"
        )
    if _is_white_void_by_mistake(dataset):
        dataset.problems.append(
            f"{root}: its masks hold only 0 and 255, for {len(names)} classes; give 255 its class "
            "in a class file, or pass --ignore 255 if 255 means unlabelled"
        )
    for split in ("train", "val"):
        if split in dataset.splits and not dataset.class_counts(split).any():
            dataset.problems.append(f"{root}: nothing in the {split} split is labelled")
    absent = np.flatnonzero(scored & (dataset.class_counts("train") == 0))
    if "train" in dataset.splits and absent.size:
        shown = ", ".join(names[index] for index in absent[:5]) + ", ..." * (absent.size > 5)
        dataset.notes.append(f"classes with no training labels: {absent.size} ({shown})")


def _is_white_void_by_mistake(dataset: Dataset) -> bool:
    """Whether ignoring 255, which nobody asked for, leaves only the background of binary masks."""
    black, white = (set(codes.spellings(value)) for value in (0, USUAL_IGNORE))
    seen = dataset.survey.holders.keys()
    is_binary = seen <= black | white and bool(seen & black and seen & white)
    is_listed = any(entry.value == USUAL_IGNORE for entry in dataset.layout.classes or [])
    is_asked = is_listed or dataset.options.ignore is not None
    is_void = all(dataset.scheme.classes[code] == IGNORED for code in seen & white)
    return is_binary and is_void and not is_asked


def _scheme_of_training(
    model: ModelConfig, layout: Layout, options: DataOptions
) -> LabelScheme | None:
    """The model's own way of reading masks, unless the data or the user gives another."""
    record = model.metadata.get("data", {})
    if "codes" not in record or options.class_file or layout.task != "segmentation":
        return None
    named = None if record.get("own_classes") else layout.classes
    if named and (layout.remap or not _are_classes_of(model, named)):
        return None
    classes = {index: index for index in range(model.num_classes)}
    classes |= {codes.from_text(text): index for text, index in record["codes"].items()}
    if options.ignore is not None:
        classes[options.ignore] = IGNORED
    return LabelScheme(model.class_names, model.palette, classes, model.ignore_index)


def _are_classes_of(model: ModelConfig, entries: list[ClassEntry]) -> bool:
    return tuple(entry.name for entry in entries) == model.class_names and all(
        entry.value in (None, index) and entry.color in (None, model.palette[index])
        for index, entry in enumerate(entries)
    )


def _is_white_a_class(model: ModelConfig, survey: Survey, options: DataOptions) -> bool:
    """Whether a binary model that learnt from masks of 0 and 1 now meets masks of 0 and 255."""
    saw_255 = model.metadata.get("data", {}).get("saw_255", True)
    is_open = model.num_classes == 2 and options.ignore is None and not saw_255
    return is_open and bool(survey.holders_of(USUAL_IGNORE))


def _in_order_of(
    model: ModelConfig, scheme: LabelScheme, layout: Layout, notes: list[str]
) -> LabelScheme:
    """Classes are matched by name where the model knows them all, and otherwise by position."""
    ours, theirs = ([name.casefold() for name in s] for s in (scheme.names, model.class_names))
    order = list(range(len(ours)))
    is_numbered = all(name.isdigit() for name in theirs)
    if ours != theirs and layout.classes:
        if set(ours) <= set(theirs) and max(Counter(theirs).values()) == 1:
            order = [theirs.index(name) for name in ours]
        elif len(ours) == len(theirs) or (is_numbered and len(ours) < len(theirs)):
            if not is_numbered:
                notes.append("the model and the data name their classes differently")
        else:
            unknown = next((n for n in scheme.names if n.casefold() not in theirs), ours[0])
            raise InputError(
                f"{layout.root} has {len(ours)} classes and the model has {len(theirs)}, "
                f"which do not include {unknown!r}"
            )
    elif len(ours) > len(theirs):
        raise InputError(f"{len(ours)} classes were asked for, and the model has {len(theirs)}")
    classes = {code: i if i == IGNORED else order[i] for code, i in scheme.classes.items()}
    names = model.class_names
    if is_numbered and layout.classes and order == list(range(len(ours))):
        names = scheme.names + names[len(ours) :]
    return LabelScheme(names, model.palette, classes, scheme.ignore)
