"""Finding the file that a list or an annotation names, often by a path from another machine."""

from collections import defaultdict
from collections.abc import Iterable

from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.names import portable, without_image_ending, without_image_suffix

_FOLDERS_INDEXED = 3


class Lookup:
    """Some of an inventory's files, by their stems."""

    def __init__(self, inventory: Inventory, entries: Iterable[Entry]) -> None:
        self._folder_names = inventory.folder_names
        # Each file is also kept under its last folders, as thousands of them may have a 0.png.
        self._files: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            stem = portable(entry.path.stem)
            for tail in _tails(list(map(portable, entry.path.parts[-_FOLDERS_INDEXED - 1 : -1]))):
                for name in {stem, without_image_ending(stem)}:
                    self._files[(*tail, name)].append(entry)

    def find(
        self,
        text: str,
        origin: Entry | None = None,
        split: str | None = None,
        but: Entry | None = None,
    ) -> list[Entry]:
        """The files that fit a stem, a name or a path best; more than one if it is ambiguous.

        Among equals, those of `split` win, and then those nearest to the file `origin`. The file
        `but` is never found.
        """
        *folders, name = portable(text.replace("\\", "/")).split("/")
        stems = dict.fromkeys((name, without_image_suffix(name)))
        scores = {}
        tries = (
            [e for s in stems for e in self._files.get((*tail, s), ())] for tail in _tails(folders)
        )
        for entry in next(filter(None, tries), []):
            own = portable(entry.path.parent.as_posix()).split("/")
            shared = _shared(folders[::-1], own[::-1])
            # The path may start anywhere, but must not lead into another folder of the set.
            above = folders[-shared - 1] if shared < len(folders) else None
            if entry is not but and (above not in self._folder_names or above in own):
                near = _shared(entry.path.parts, origin.path.parts) if origin else 0
                is_named = portable(entry.path.name) == name, portable(entry.path.stem) in stems
                scores[entry] = shared, entry.split == split, near, is_named, -len(own)
        best = max(scores.values(), default=None)
        return [entry for entry, score in scores.items() if score == best]


def _tails(folders: list[str]) -> list[list[str]]:
    """The last few folders, then fewer, down to none."""
    return [folders[at:] for at in range(max(len(folders) - _FOLDERS_INDEXED, 0), len(folders) + 1)]


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    """The length of the common start."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
