"""Finding the file that a list or an annotation names, often by a path from another machine."""

from collections import defaultdict
from collections.abc import Iterable

from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.names import portable, without_image_suffix


class Lookup:
    """Some of an inventory's files, by their stems."""

    def __init__(self, inventory: Inventory, entries: Iterable[Entry]) -> None:
        self._folder_names = inventory.folder_names
        # Each file is also kept under its folder's name, as thousands of folders may have a 0.png.
        self._files: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            stem = portable(entry.path.stem)
            self._files[stem,].append(entry)
            self._files[portable(entry.path.parent.name), stem].append(entry)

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
        found = [e for stem in stems for e in self._files.get((*folders[-1:], stem), ())]
        for entry in found or [e for stem in stems for e in self._files.get((stem,), ())]:
            own = portable(entry.path.parent.as_posix()).split("/")
            shared = _shared(folders[::-1], own[::-1])
            # The path may start anywhere, but must not lead into another folder of the set.
            above = folders[-shared - 1] if shared < len(folders) else None
            if entry is not but and (above not in self._folder_names or above in own):
                near = _shared(entry.path.parts, origin.path.parts) if origin else 0
                is_named = portable(entry.path.name) == name
                scores[entry] = shared, entry.split == split, near, is_named, -len(own)
        best = max(scores.values(), default=None)
        return [entry for entry, score in scores.items() if score == best]


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    """The length of the common start."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
