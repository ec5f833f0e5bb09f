"""Palette masks are read by index. This finds those whose indices are not class ids.

Editors and PNG optimisers number each file's colours as they please.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from mbaops.data import codes
from mbaops.models.config import Color

_REMEDY = "save the masks as RGB, or with one palette in the order of the classes"


class Palettes:
    """The colours that the masks seen so far give to the indices that they use."""

    def __init__(self) -> None:
        self._colors: dict[int, set[Color]] = defaultdict(set)
        self._first_index: dict[Color, tuple[int, str]] = {}
        self._first_trimmed: dict[int, tuple[Color, str]] = {}

    def add(self, file: str, palette: Sequence[Color], used: Collection[int]) -> str | None:
        """Returns a problem if this file's numbering contradicts an earlier one's."""
        colors = {index: palette[index] for index in used if index < len(palette)}
        for index, color in colors.items():
            self._colors[index].add(color)
        for index, color in colors.items():
            before, other = self._first_index.setdefault(color, (index, file))
            if before != index and len(self._colors[index] | self._colors[before]) > 1:
                return f"{file}: {color} has the index {index}, but {before} in {other}; {_REMEDY}"
        # Two full palettes may paint the same ids differently, but not two that were cut to fit.
        for index, color in colors.items() if len(colors) == len(palette) else ():
            earlier, other = self._first_trimmed.setdefault(index, (color, file))
            if earlier != color:
                return f"{file}: the index {index} is {color}, but {earlier} in {other}; {_REMEDY}"
        return None

    def contradiction(self, classes: Mapping[int, int]) -> str | None:
        """A problem if every colour belongs to a class, but some index to another one."""
        if all(codes.color_code(color) in classes for color in self._first_index):
            for color, (index, file) in self._first_index.items():
                if classes[codes.color_code(color)] != classes.get(index):
                    return (
                        f"{file}: the index {index} and its colour {color} stand for different "
                        f"classes; {_REMEDY}"
                    )
        return None
