"""Palette masks are read by index. This finds those that must be read by colour.

Editors and PNG optimisers number each file's colours as they please.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from mbaops.data import codes
from mbaops.models.config import Color

_BLACK_AND_WHITE = {(0, 0, 0), (255, 255, 255)}


class Palettes:
    """The colours that the masks seen so far give to the indices that they use.

    `conflict` describes the first file whose numbering contradicts an earlier one's.
    """

    def __init__(self) -> None:
        self.conflict: str | None = None
        self._colors: dict[int, set[Color]] = defaultdict(set)
        self._first_index: dict[Color, tuple[int, str]] = {}
        self._first_trimmed: dict[int, tuple[Color, str]] = {}

    def add(self, file: str, palette: Sequence[Color], used: Collection[int]) -> None:
        colors = {index: palette[index] for index in used if 0 <= index < len(palette)}
        for index, color in colors.items():
            self._colors[index].add(color)
        for index, color in colors.items():
            before, other = self._first_index.setdefault(color, (index, file))
            if before != index and len(self._colors[index] | self._colors[before]) > 1:
                found = f"{file}: {color} has the index {index}, but {before} in {other}"
                self.conflict = self.conflict or found
        # Two full palettes may paint the same ids differently, but not two that were cut to fit.
        for index, color in colors.items() if len(colors) == len(palette) else ():
            earlier, other = self._first_trimmed.setdefault(index, (color, file))
            if earlier != color:
                found = f"{file}: the index {index} is {color}, but {earlier} in {other}"
                self.conflict = self.conflict or found

    def contradiction(self, classes: Mapping[int, int]) -> str | None:
        """Describes an index and its colour that are different classes, if every colour is one."""
        colors = self._first_index.keys()
        by_color = {color: classes.get(codes.color_code(color)) for color in colors}
        # PNG optimisers turn grey values into a palette of those greys.
        is_grey = all(len(set(color)) == 1 for color in colors) and colors - _BLACK_AND_WHITE
        if None in by_color.values() and is_grey:
            by_color = {color: classes.get(color[0]) for color in colors}
        for color, (index, file) in self._first_index.items():
            if None not in by_color.values() and by_color[color] != classes.get(index):
                return f"{file}: the index {index} and its colour {color} are different classes"
        return None
