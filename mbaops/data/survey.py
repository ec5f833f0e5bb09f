"""One pass over a data set that decodes every file, and keeps only counts and complaints."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mbaops.data import codes
from mbaops.data.annotations import MaskFile, Unusable
from mbaops.data.bands import BandCensus, Measure, measure, require_bands
from mbaops.data.lookahead import read_ahead
from mbaops.data.options import MAX_CLASSES, DataOptions
from mbaops.data.palettes import Palettes
from mbaops.data.pixels import all_missing, real_bands
from mbaops.data.rasters import Raster, naming, read_palette
from mbaops.data.samples import Reader, Sample
from mbaops.errors import InputError
from mbaops.extras import MissingExtraError
from mbaops.models.config import Color, Preprocessing, Task
from mbaops.progress import track

MAX_COLORS = 1024


@dataclass
class Survey:
    """Pixels by split and code, and for each code its files and its largest area in one of them.

    For a mask per class, the codes are the class indices. `hidden` counts those of the pixels
    at which the image has no data, and `missing` all such pixels. `copies` are the training images
    that repeat a validation image; nothing of them is counted.
    """

    pixels: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sizes: dict[str, Counter[tuple[int, int]]] = field(default_factory=lambda: defaultdict(Counter))
    holders: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    largest_area: Counter[int] = field(default_factory=Counter)
    largest_in: dict[int, Sample] = field(default_factory=dict)
    hidden: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    missing: Counter[str] = field(default_factory=Counter)
    bands: BandCensus = field(default_factory=BandCensus)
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
    hidden: dict[int, int]
    missing: int
    bands: int
    has_spare_band: bool
    measure: Measure


def take_survey(
    splits: dict[str, list[Sample]],
    task: Task,
    options: DataOptions,
    read: Reader,
    progress: bool,
    finds_copies: bool = False,
    model: Preprocessing | None = None,
) -> Survey:
    """Reads every sample of `splits`; a file that cannot be used becomes one of the problems.

    So does an image whose bands do not suit `model`, the preprocessing of a trained model.
    """

    def inspect(sample: Sample) -> _Finding | str:
        try:
            if isinstance(sample.label, Unusable):
                sample.label.read(0, 0)
            return _inspect(sample, *read(sample, options.exif), task, options, model)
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
    survey.hidden[split].update(finding.hidden)
    survey.missing[split] += finding.missing
    survey.bands.add(
        sample.name, finding.bands, finding.has_spare_band, finding.measure, split == "train"
    )


def _tally(values: np.ndarray, task: Task) -> dict[int, int]:
    if task != "multilabel":
        return codes.count(values)
    areas = (values == 1).sum(axis=(0, 1)).tolist()
    return {index: area for index, area in enumerate(areas) if area}


def _inspect(
    sample: Sample,
    image: Raster,
    values: np.ndarray,
    task: Task,
    options: DataOptions,
    model: Preprocessing | None,
) -> _Finding:
    counts = _tally(values, task)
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
    channels = model.in_channels if model else options.in_channels
    bands, gaps = real_bands(image, channels)
    if model:
        with naming(sample.image if isinstance(sample.image, Path) else Path(sample.name)):
            require_bands(bands, model)
    missing = None if task == "classification" else all_missing(gaps)
    digest = hashlib.sha1(np.ascontiguousarray(bands).data, usedforsecurity=False).digest()
    label = sample.label
    is_by_index = isinstance(label, MaskFile) and not label.ids and values.ndim == 2
    palette = read_palette(sample.files[1]) if is_by_index else None
    return _Finding(
        (bands.shape[0], bands.shape[1]),
        digest,
        counts,
        [] if palette is None else list(map(tuple, palette.tolist())),
        {} if missing is None else _tally(values[missing][None], task),
        0 if missing is None else int(missing.sum()),
        bands.shape[2],
        real_bands(image, bands.shape[2] + 1)[0].shape != bands.shape if image.has_alpha else False,
        measure(bands, gaps, channels, options.white_level),
    )
