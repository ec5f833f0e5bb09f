"""One pass over a data set that decodes every file, and keeps only counts and complaints."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from mbaops.data import codes
from mbaops.data.annotations import MaskFile, Unusable
from mbaops.data.lookahead import read_ahead
from mbaops.data.options import MAX_CLASSES, ExifPolicy
from mbaops.data.palettes import Palettes
from mbaops.data.rasters import read_palette
from mbaops.data.samples import Reader, Sample
from mbaops.errors import InputError
from mbaops.models.config import Color, Task
from mbaops.progress import track

MAX_COLORS = 1024


@dataclass
class Survey:
    """Pixels by split and code, and for each code its files and its largest area in one of them.

    For a mask per class, the codes are the class indices.
    """

    pixels: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sizes: dict[str, Counter[tuple[int, int]]] = field(default_factory=lambda: defaultdict(Counter))
    holders: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    largest_area: Counter[int] = field(default_factory=Counter)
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


def take_survey(
    splits: dict[str, list[Sample]], task: Task, exif: ExifPolicy, read: Reader, progress: bool
) -> Survey:
    """Reads every sample of `splits`; a file that cannot be used becomes one of the problems."""

    def inspect(sample: Sample) -> _Finding | str:
        try:
            if isinstance(sample.label, Unusable):
                sample.label.read(0, 0)
            return _inspect(sample, *read(sample, exif), task)
        except InputError as error:
            return str(error)

    survey, copies = Survey(), []
    trained_on: dict[bytes, Sample] = {}
    for split, samples in splits.items():
        findings = track(read_ahead(inspect, samples), f"checking {split}", len(samples), progress)
        for finding, sample in zip(findings, samples, strict=True):
            if isinstance(finding, str):
                survey.problems.append(finding)
                continue
            if conflict := survey.palettes.add(
                sample.label_source, finding.palette, finding.counts
            ):
                survey.problems.append(conflict)
            survey.pixels[split].update(finding.counts)
            survey.sizes[split][finding.size] += 1
            for code, area in finding.counts.items():
                survey.holders[code].append(sample)
                survey.largest_area[code] = max(survey.largest_area[code], area)
            if split == "train":
                trained_on[finding.digest] = sample
            elif trained_on.get(finding.digest, sample) is not sample:
                copies.append(f"{sample.name} and {trained_on[finding.digest].name}")
    survey.problems = list(dict.fromkeys(survey.problems))
    if copies:
        survey.notes.append(
            f"scores will be too high: {len(copies)} held-out images are copies of training "
            f"images, such as {copies[0]}"
        )
    return survey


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
    palette = read_palette(label.path) if isinstance(label, MaskFile) and not label.ids else None
    palette = [] if palette is None else list(map(tuple, palette.tolist()))
    return _Finding((image.shape[0], image.shape[1]), digest, counts, palette)
