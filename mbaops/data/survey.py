"""One pass over a data set that decodes every file, and keeps only counts and complaints."""

import hashlib
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from mbaops.data import codes
from mbaops.data.annotations import Unusable
from mbaops.data.options import ExifPolicy
from mbaops.data.samples import Reader, Sample
from mbaops.errors import InputError
from mbaops.models.config import Task
from mbaops.progress import track

MAX_COLORS = 1024
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class Survey:
    """Pixels by split and code, and for each code its files and its largest area in one of them.

    For a mask per class, the codes are the class indices.
    """

    pixels: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sizes: dict[str, Counter[tuple[int, int]]] = field(default_factory=lambda: defaultdict(Counter))
    holders: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    largest_area: Counter[int] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Finding:
    size: tuple[int, int]
    digest: bytes
    counts: dict[int, int]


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


def read_ahead(read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """As `map`, on threads, holding only as many results as there are threads."""
    threads = min(8, os.cpu_count() or 1)
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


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
    digest = hashlib.sha1(np.ascontiguousarray(image).data, usedforsecurity=False).digest()
    return _Finding((image.shape[0], image.shape[1]), digest, counts)
