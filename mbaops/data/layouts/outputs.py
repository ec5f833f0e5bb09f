"""The folders that mbaops itself has written, which users often keep inside their data."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_RUN_FILES = {"config.yaml", "split.json", "samples.jpg", "checkpoint.pt"}
_REPORT_FILES = {"scores.json", "confusion.png"}
_RESULTS = {"classes.json", "masks", "overlays", "probabilities", "predictions.csv"}
_LEGEND_START = b'[\n{"id": 0, "name": '


def find_outputs(paths: Iterable[Path], asked: Iterable[Path]) -> dict[Path, str]:
    """Each such folder among `paths`, with what it holds, unless a folder `asked` for is in it."""
    names: dict[Path, set[str]] = defaultdict(set)
    for path in paths:
        while path.name and path.name not in names[path.parent]:
            names[path.parent].add(path.name)
            path = path.parent
    for folder in asked:
        for parent in (folder, *folder.parents):
            names.pop(parent, None)
    return {folder: kind for folder, own in names.items() if (kind := _kind(folder, own))}


def _kind(folder: Path, names: set[str]) -> str | None:
    if len(names & _RUN_FILES) > 2:
        return "a training run"
    if names >= _REPORT_FILES:
        return "a report of scores"
    if names <= _RESULTS and (folder / "classes.json").is_file():
        with (folder / "classes.json").open("rb") as file:
            return "a model's predictions" if file.read(100).startswith(_LEGEND_START) else None
    return None
