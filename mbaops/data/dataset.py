"""A data set that has been recognised, split and checked, for training or for scoring a model."""

import os
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mbaops.data import bands, codes, held_out, one_logit
from mbaops.data.annotations import UNLABELLED, MaskFile
from mbaops.data.class_files import VOID_NAMES, ClassEntry
from mbaops.data.deduction import USUAL_IGNORE, VOID_NAMES_AT_THE_END, Deduction
from mbaops.data.layouts import FLAGS, known_sets, recognise
from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.layouts.names import split_named
from mbaops.data.matching import in_order_of, is_numbered
from mbaops.data.options import DataOptions
from mbaops.data.pixels import is_strict, mean_pixel, pixels_of
from mbaops.data.resizing import resize_sample
from mbaops.data.samples import Reader, Sample
from mbaops.data.scheme import LabelScheme
from mbaops.data.splits import Splits, for_resuming, for_scoring, for_training
from mbaops.data.survey import Survey, take_survey
from mbaops.data.tables import first_few
from mbaops.data.torch_datasets import TorchDatasets
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig, Preprocessing, Task

Source = str | os.PathLike[str] | TorchDatasets | None

_PROBLEMS_SHOWN = 100
_LARGEST_DEFAULT_CROP = {"segmentation": 512, "multilabel": 512, "classification": 64}


@dataclass(frozen=True)
class Dataset:
    """`held_out` holds the validation images, where the data's own files do not name them.

    `preprocessing` says how images are read. If `awaits_backbone`, they are ordinary photos, whose
    mean and deviation `for_model` supplies.
    Where the user's options took the place of the classes that the set names, `replaced` has those.
    `background` names the class that `for_one_logit` has dropped.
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
    replaced: list[str] | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    awaits_backbone: bool = False
    background: str | None = None

    @property
    def can_mirror(self) -> bool:
        """False where a class is named for a side, so that a mirrored label would be wrong."""
        return not self.scheme.sided

    @property
    def band_statistics(self) -> dict[str, Any]:
        """The `fill` and `spread` that `augment` takes for these images."""
        preprocessing = self.preprocessing
        are_photos = preprocessing.in_channels == 3 and preprocessing.value_range is None
        deviation = 255 * np.array(preprocessing.std)
        deviation = deviation[::-1] if preprocessing.channel_order == "bgr" else deviation
        return {"fill": mean_pixel(preprocessing), "spread": None if are_photos else deviation}

    def for_model(self, own: Preprocessing) -> "Dataset":
        """This set for a new model, whose `own` preprocessing is what its backbone expects."""
        if not self.awaits_backbone:
            return self
        kept = {"mean": own.mean, "std": own.std, "channel_order": own.channel_order}
        return replace(self, preprocessing=replace(self.preprocessing, **kept))  # type: ignore[arg-type]

    def for_one_logit(self) -> "Dataset":
        """If this set has masks of two classes, the multi-label set of the second one alone."""
        if self.layout.task != "segmentation" or len(self.scheme.names) != 2:
            return self
        scheme, background = one_logit.without_background(self.scheme), self.scheme.names[0]
        return replace(self, task="multilabel", scheme=scheme, background=background)

    def load(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The pixels, and labels in which `IGNORED` marks what is left out or has no data.

        They are (H, W) class indices, (H, W, classes) of 0 and 1 for the multi-label task,
        or (1, 1) for classification.
        """
        image, values = self.read(sample, self.options.exif)
        pixels, missing = pixels_of(image, self.preprocessing)
        labels = self._encode(values, sample)
        if missing is not None and self.task != "classification":
            labels[missing] = IGNORED
        return pixels, labels

    def load_resized(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """As `load`, at the working size if there is one. A whole image's label stays (1, 1)."""
        pixels, labels = self.load(sample)
        if self.preprocessing.size is None:
            return pixels, labels
        pixels, resized = resize_sample(pixels, labels, self.preprocessing.size)
        return pixels, labels if self.task == "classification" else resized

    def _encode(self, values: np.ndarray, sample: Sample) -> np.ndarray:
        if self.layout.task == "multilabel":
            labels = np.full((*values.shape[:2], len(self.scheme.names)), IGNORED, np.int8)
            planes = np.where(values == UNLABELLED, np.int8(IGNORED), values.view(np.int8))
            labels[..., list(self.scheme.classes.values())] = planes
            return labels
        labels = self.scheme.encode(values, sample.label_source)
        if self.task == "multilabel":
            planes = (labels[..., None] == np.arange(len(self.scheme.names))).view(np.int8)
            planes[labels == IGNORED] = IGNORED
            return planes
        return labels

    def class_counts(self, split: str) -> np.ndarray:
        """Labelled pixels of each class, or images for classification."""
        counts = np.zeros(len(self.scheme.names), np.int64)
        hidden = self.survey.hidden[split] if is_strict(self.preprocessing) else Counter()
        for code, pixels in (self.survey.pixels[split] - hidden).items():
            if 0 <= (index := self.scheme.classes.get(code, IGNORED)) < len(counts):
                counts[index] += pixels
        return counts

    def class_shares(self, split: str) -> np.ndarray:
        """Each class's share of the labelled pixels or images."""
        counts = self.class_counts(split)
        is_partial = self.layout.task == "multilabel" or self.background is not None
        total = self.pixels(split) if is_partial else counts.sum()
        return counts / max(total, 1)

    def pixels(self, split: str) -> int:
        return sum(height * width * n for (height, width), n in self.survey.sizes[split].items())

    def crop_size(self, crop: int | None, split: str = "train") -> tuple[int, int]:
        """`crop` a side, or else the working or the median size, up to `_LARGEST_DEFAULT_CROP`."""
        if self.task == "classification" and self.options.size:
            return self.options.size
        if crop is not None:
            return crop, crop
        size = None if self.task == "classification" else self.preprocessing.size
        sides = size or np.median(list(self.survey.sizes[split].elements()), axis=0)
        height, width = (min(int(side), _LARGEST_DEFAULT_CROP[self.task]) for side in sides)
        return height, width

    def record(self) -> dict[str, Any]:
        """What a model keeps, so that scoring it later reads the data in the same way."""
        is_whole = self.background is None
        classes = self.scheme.classes if is_whole else one_logit.swapped(self.scheme)
        return {
            "codes": {codes.to_text(code): index for code, index in classes.items()},
            **({} if is_whole else {"background": self.background}),
            "ignore": self.options.ignore,
            "saw_255": bool(self.survey.holders_of(USUAL_IGNORE)),
            "exif": self.options.exif,
            "own_classes": self.replaced is not None,
            "replaced": self.replaced,
            "binary": self.options.binary,
            "max_bands": self.preprocessing.max_bands,
            **held_out.describe(self.held_out),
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
    data: Source,
    options: DataOptions,
    *,
    multilabel: bool = False,
    classifies: bool = False,
    start: ModelConfig | None = None,
    split: dict[str, list[str]] | None = None,
    with_test: bool = False,
    read: Reader = Sample.read,
    progress: bool = False,
) -> Dataset:
    """Reads and checks the train and val splits. Faults in single files become `problems`.

    `start` is the model that training starts from. A resumed run also gives its `split` by the
    samples' names, and then gets the images, the classes and the preprocessing that it had.
    """
    resumed = start if split else None
    task: Task | None = "classification" if classifies else "multilabel" if multilabel else None
    kept = {name for names in (split or {}).values() for name in names}
    layout = layout_of(data, options, resumed.task if resumed else task, kept)
    resumed = resumed and one_logit.with_background(resumed, layout)
    notes = list(layout.notes)
    if split:
        splits, is_drawn = for_resuming(layout, split, notes), False
    else:
        splits, is_drawn = for_training(layout.splits, options, notes)
    if not with_test and (test := splits.pop("test", None)):
        notes.append(f"the test split is not used in training: {len(test)} images")

    kept_input = start.preprocessing if start else None
    asked = replace(options, in_channels=bands.channels_asked(options, kept_input))

    def survey_of(splits: Splits) -> Survey:
        model = resumed.preprocessing if resumed else None
        return take_survey(splits, layout.task, asked, read, progress, not split, model)

    survey = survey_of(splits)
    is_own = known_sets.forget_wrong_guess(layout, survey, resumed) or bool(options.class_file)
    fixed = _scheme_of_training(resumed, layout, options, is_resumed=True) if resumed else None
    splits, deduction, scheme = _deduce(
        splits, Deduction(layout, options, survey), fixed, survey_of
    )
    survey = deduction.survey
    if copies := set(survey.copies):
        splits["train"] = [sample for sample in splits["train"] if sample not in copies]
        notes.append(
            f"training images with a copy in val are left out: {len(copies)}, "
            f"such as {survey.copies[0].name}"
        )
    problems = ([] if split else layout.doubts) + survey.problems + deduction.problems
    if resumed and layout.kind == "labelme" and {*scheme.names} > {*resumed.class_names}:
        scheme = in_order_of(resumed, scheme, layout, survey.holders)
    elif resumed and scheme.names != resumed.class_names:
        problems.append(f"{layout.root}: its classes have changed since the run began")
    if resumed:
        preprocessing, awaits_backbone = resumed.preprocessing, False
    else:
        preprocessing, awaits_backbone = bands.for_training(
            survey.bands, asked, kept_input, problems
        )
    dataset = Dataset(
        layout,
        options,
        "multilabel" if multilabel and layout.task == "segmentation" else layout.task,
        splits,
        splits["val"] if is_drawn or options.val_list else [],
        scheme,
        survey,
        notes + survey.notes + deduction.notes,
        problems,
        read,
        _names_in(data, options, layout) if is_own or deduction.dropped_names else None,
        preprocessing,
        awaits_backbone,
    )
    _note_how_it_is_read(dataset)
    if not dataset.can_mirror:
        dataset.notes.append(f"samples are never mirrored, as {scheme.sided[0]!r} names a side")
    if not problems:
        _check_there_is_something_to_learn(dataset)
    return dataset


def open_for_scoring(
    data: Source,
    split: str,
    model: ModelConfig,
    options: DataOptions,
    *,
    progress: bool = False,
) -> Dataset:
    """Reads and checks one split, whose labels become the class indices of `model`."""
    record = model.data_record
    layout = layout_of(data, options, model.task)
    require_task(layout, model.task, model.architecture)
    has_one_logit, model = model.num_outputs == 1, one_logit.with_background(model, layout)
    notes = list(layout.notes)
    split = split_named(split) or split
    splits = {split: for_scoring(layout, split, record, options, notes)}
    if options.exif == "auto":
        options = replace(options, exif=record.get("exif", "auto"))

    def survey_of(splits: Splits) -> Survey:
        return take_survey(
            splits, layout.task, options, Sample.read, progress, model=model.preprocessing
        )

    survey = survey_of(splits)
    known_sets.forget_wrong_guess(layout, survey, model)
    fixed = _scheme_of_training(model, layout, options)
    if options.ignore is None:
        is_unusual = not (record or layout.classes) and model.ignore_index != USUAL_IGNORE
        ignore = model.ignore_index if is_unusual else record.get("ignore")
        options = replace(options, ignore=ignore)
    if not layout.classes:
        options = replace(options, classes=options.classes or model.num_classes)
    options = replace(options, binary=options.binary or record.get("binary", False))
    if options.binary or _is_white_a_class(model, survey, options):
        fixed = None
    splits, deduction, scheme = _deduce(
        splits, Deduction(layout, options, survey), fixed, survey_of
    )
    if options.binary and not layout.classes and model.num_classes == 2:
        scheme = replace(scheme, names=model.class_names)
    survey = deduction.survey
    problems = layout.doubts + survey.problems + deduction.problems
    notes += deduction.notes
    dataset = Dataset(
        layout,
        options,
        model.task,
        splits,
        [],
        in_order_of(model, scheme, layout, survey.holders),
        survey,
        notes,
        problems,
        Sample.read,
        preprocessing=bands.for_scoring(survey.bands, options, model, notes, problems),
    )
    _note_how_it_is_read(dataset)
    return dataset.for_one_logit() if has_one_logit else dataset


def require_task(layout: Layout, task: Task, architecture: str) -> None:
    """Refuses data whose labels are not of the kind that the model predicts."""
    if layout.task != task and (layout.task, task) != ("segmentation", "multilabel"):
        remedy = "if its folders are classes, pass --class-folders"
        remedy = remedy if task == "classification" else f"if it has masks, {FLAGS}"
        raise InputError(
            f"{layout.root} is laid out as {layout.kind}, which is {layout.task} data, but "
            f"{architecture} here does {task}; {remedy}. docs/data.md lists the layouts"
        )


def layout_of(
    data: Source, options: DataOptions, task: Task | None = None, kept: Set[str] = frozenset()
) -> Layout:
    if isinstance(data, TorchDatasets):
        return data.layout(options)
    return recognise(data, options, task, kept)


def _names_in(data: Source, options: DataOptions, layout: Layout) -> list[str]:
    """The names that a set gives its classes without --class-file."""
    try:
        own = layout_of(data, replace(options, class_file=None)) if options.class_file else layout
    except InputError:
        return []
    return [entry.name for entry in own.classes or []]


def _deduce(
    splits: Splits,
    deduction: Deduction,
    fixed: LabelScheme | None,
    survey_of: Callable[[Splits], Survey],
) -> tuple[Splits, Deduction, LabelScheme]:
    """The scheme. Palette masks whose indices are not its ids are read again, by their colours."""
    layout, palettes = deduction.layout, deduction.survey.palettes
    scheme = deduction.scheme(fixed)
    fault = palettes.conflict or palettes.contradiction(scheme.classes)
    if not fault:
        return splits, deduction, scheme
    has_both = any(entry.color and entry.value is not None for entry in layout.classes or [])
    if has_both and not palettes.conflict and not fixed:
        deduction.problems.append(f"{fault}; keep either the ids or the colours in the class file")
        return splits, deduction, scheme

    def by_color(sample: Sample) -> Sample:
        label = sample.label
        is_file = isinstance(label, MaskFile) and not label.ids
        return (
            replace(sample, label=MaskFile(sample.files[1], by_color=True)) if is_file else sample
        )

    anew = {sample: by_color(sample) for samples in splits.values() for sample in samples}
    splits = {split: [anew[sample] for sample in samples] for split, samples in splits.items()}
    deduction = Deduction(layout, deduction.options, survey_of(splits))
    deduction.notes.append(f"palette masks are read by colour, because of {fault}")
    return splits, deduction, deduction.scheme(fixed)


def _note_how_it_is_read(dataset: Dataset) -> None:
    """Says what is ignored, and what becomes of images that are not 8-bit RGB or grey."""
    survey, notes = dataset.survey, dataset.notes
    pixels = sum(survey.pixels.values(), Counter())
    ignored = [code for code in sorted(pixels) if dataset.scheme.classes.get(code) == IGNORED]
    names = [e.name for e in dataset.layout.classes or [] if e.name.lower() in VOID_NAMES]
    names += [e.name for e in (dataset.layout.classes or [])[-1:] if _is_dropped(e, dataset)]
    if ignored:
        shown = first_few(list(map(codes.describe, ignored)))
        share = sum(pixels[code] for code in ignored) / pixels.total()
        named = f". The class {names[0]!r} is ignored for its name" if names else ""
        notes.append(f"ignored in the loss and the scores: {shown}, {share:.2%} of pixels{named}")
    if (missing := survey.missing.total()) and is_strict(dataset.preprocessing):
        share = missing / sum(map(dataset.pixels, dataset.splits))
        notes.append(
            f"ignored, as the images have no data or are transparent: {share:.2%} of pixels"
        )
    notes += bands.describe(survey.bands, dataset.preprocessing)


def _is_dropped(entry: ClassEntry, dataset: Dataset) -> bool:
    return entry.name.lower() in VOID_NAMES_AT_THE_END and entry.name not in dataset.scheme.names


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
        shown = first_few([names[index] for index in absent])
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
    model: ModelConfig, layout: Layout, options: DataOptions, is_resumed: bool = False
) -> LabelScheme | None:
    """The model's own way of reading masks, unless the data or the user gives another."""
    record = model.data_record
    if "codes" not in record or options.class_file or layout.task != "segmentation":
        return None
    named = layout.classes
    names = [entry.name for entry in named or []]
    # Older models do not say which names were replaced, but cannot have replaced their own.
    is_new_to_it = set(names).isdisjoint(model.class_names[1:])
    was_replaced = names == record["replaced"] if "replaced" in record else is_new_to_it
    if record.get("own_classes") and (was_replaced or layout.is_guessed or is_resumed):
        named = None
    if is_resumed and is_numbered(model.class_names):
        named = None
    if named and (layout.remap or not _are_classes_of(model, named)):
        return None
    classes = {index: index for index in range(0 if is_resumed else model.num_classes)}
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
    saw_255 = model.data_record.get("saw_255", True)
    is_open = model.num_classes == 2 and options.ignore is None and not saw_255
    return is_open and bool(survey.holders_of(USUAL_IGNORE))
