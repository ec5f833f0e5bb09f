"""One pass over a data set that decodes every file, and keeps only counts and complaints."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from mbaops.data import codes
from mbaops.data.annotations import MaskFile, Unusable
from mbaops.data.images import ValueRange
from mbaops.data.lookahead import read_ahead
from mbaops.data.options import MAX_CLASSES, ExifPolicy
from mbaops.data.palettes import Palettes
from mbaops.data.rasters import read_palette
from mbaops.data.samples import Reader, Sample
from mbaops.data.value_range import Extremes, extremes
from mbaops.errors import InputError
from mbaops.extras import MissingExtraError
from mbaops.models.config import Color, Task
from mbaops.progress import track

MAX_COLORS = 1024


@dataclass
class Survey:
    """Pixels by split and code, and for each code its files and its largest area in one of them.

    For a mask per class, the codes are the class indices. `ranges` holds the extremes of the images
    that are not uint8, by whether they are floating point. `copies` are the training images that
    repeat a validation image; nothing of them is counted.
    """

    pixels: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sizes: dict[str, Counter[tuple[int, int]]] = field(default_factory=lambda: defaultdict(Counter))
    holders: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    largest_area: Counter[int] = field(default_factory=Counter)
    largest_in: dict[int, Sample] = field(default_factory=dict)
    ranges: Extremes = field(default_factory=dict)
    with_more_bands: list[Sample] = field(default_factory=list)
    copies: list[Sample] = field(default_factory=list)
    palettes: Palettes = field(default_factory=Palettes)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def holders_of(self, value: int) -> list[Sample]:
        """The samples that hold a value, by itself or as equal red, green and blue."""
        return [sample for code in codes.spellings(value) for sample in self.holders.get(code, [])]


@dataclass(frozen=True)
class _Finding:
    size: tuple[int, int]
    digest: bytes
    counts: dict[int, int]
    palette: list[Color]
    bands: int
    is_float: bool
    extremes: ValueRange | None


def take_survey(
    splits: dict[str, list[Sample]],
    task: Task,
    exif: ExifPolicy,
    read: Reader,
    progress: bool,
    finds_copies: bool = False,
) -> Survey:
    """Reads every sample of `splits`; a file that cannot be used becomes one of the problems."""

    def inspect(sample: Sample) -> _Finding | str:
        try:
            if isinstance(sample.label, Unusable):
                sample.label.read(0, 0)
            return _inspect(sample, *read(sample, exif), task)
        except MissingExtraError:
            raise
        except InputError as error:
            return str(error)

    survey = Survey()
    scored: dict[str, dict[bytes, Sample]] = {"val": {}, "test": {}}
    copies: dict[Sample, _Finding] = {}
    in_test = []
    for split, samples in sorted(splits.items(), key=lambda item: item[0] == "train"):
        findings = track(read_ahead(inspect, samples), f"checking {split}", len(samples), progress)
        for finding, sample in zip(findings, samples, strict=True):
            if isinstance(finding, str):
                survey.problems.append(finding)
            elif split != "train":
                scored.get(split, {})[finding.digest] = sample
                _count(survey, split, sample, finding)
            elif finds_copies and scored["val"].get(finding.digest, sample) is not sample:
                copies[sample] = finding
            else:
                in_test += [sample.name] * (finding.digest in scored["test"])
                _count(survey, split, sample, finding)
    if copies and len(copies) == len(splits["train"]):
        survey.notes.append("every training image is also in val, so scores are training scores")
        for sample, finding in copies.items():
            _count(survey, "train", sample, finding)
    else:
        survey.copies = list(copies)
    if in_test:
        survey.notes.append(
            f"training images with a copy in test: {len(in_test)}, such as {in_test[0]}"
        )
    survey.problems = list(dict.fromkeys(survey.problems))
    return survey


def _count(survey: Survey, split: str, sample: Sample, finding: _Finding) -> None:
    survey.palettes.add(sample.label_source, finding.palette, finding.counts)
    survey.pixels[split].update(finding.counts)
    survey.sizes[split][finding.size] += 1
    for code, area in finding.counts.items():
        survey.holders[code].append(sample)
        if area > survey.largest_area[code]:
            survey.largest_area[code], survey.largest_in[code] = area, sample
    if finding.bands > 3:
        survey.with_more_bands.append(sample)
    if finding.extremes:
        values = (*finding.extremes, *survey.ranges.get(finding.is_float, ()))
        survey.ranges[finding.is_float] = min(values), max(values)


def _inspect(sample: Sample, image: np.ndarray, values: np.ndarray, task: Task) -> _Finding:
    if task == "multilabel":
        areas = (values == 1).sum(axis=(0, 1)).tolist()
        counts = {index: area for index, area in enumerate(areas) if area}
    else:
        counts = codes.count(values)
    if values.ndim == 3 and task != "multilabel" and len(counts) > MAX_COLORS:
        raise InputError(
            f"{sample.label_source}: has {len(counts):,} colours; it is a photo, "
            "or a mask that was smoothed or compressed"
        )
    if len(counts) > MAX_CLASSES + 1:  # one more may be ignored
        raise InputError(
            f"{sample.label_source}: has {len(counts):,} values, over the limit of "
            f"{MAX_CLASSES:,} classes; it is a picture or a depth map, not a mask"
        )
    digest = hashlib.sha1(np.ascontiguousarray(image).data, usedforsecurity=False).digest()
    label = sample.label
    is_by_index = isinstance(label, MaskFile) and not label.ids and values.ndim == 2
    palette = read_palette(sample.files[1]) if is_by_index else None
    return _Finding(
        (image.shape[0], image.shape[1]),
        digest,
        counts,
        [] if palette is None else list(map(tuple, palette.tolist())),
        image.shape[2],
        image.dtype.kind == "f",
        None if image.dtype == np.uint8 else extremes(image),
    )
