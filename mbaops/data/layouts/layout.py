"""What the files of a data set say about it, before any image is decoded."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mbaops.data.class_files import ClassEntry
from mbaops.data.samples import Sample
from mbaops.models.config import Task

UNSPLIT = "all"
IGNORED = -100


@dataclass
class Layout:
    """`splits` has the keys train, val and test, or `UNSPLIT` in place of train.

    `classes` is None where the set names none, and `is_guessed` says that they are those of a
    public set which the file names point to. `remap` takes mask values to class indices or
    `IGNORED`, in sets where that is not given by the classes' own values.

    `spare` holds the samples that are in no split. `sources` are the lists and class files that
    were read, and `reasons` says why a file is not used, where a reader knows that. `doubts` are
    the questions that the user must settle.
    """

    kind: str
    root: Path
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    task: Task = "segmentation"
    classes: list[ClassEntry] | None = None
    remap: dict[int, int] | None = None
    is_guessed: bool = False
    is_listed: bool = False
    spare: list[Sample] = field(default_factory=list)
    sources: set[Path] = field(default_factory=set)
    reasons: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.splits.values() for sample in samples]

    def add(self, split: str | None, sample: Sample) -> None:
        self.splits.setdefault(split or UNSPLIT, []).append(sample)

    def leave_out(self, samples: Iterable[Sample], reason: str) -> None:
        for sample in samples:
            self.spare.append(sample)
            self.reasons |= dict.fromkeys(sample.files, reason)
