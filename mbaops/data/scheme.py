"""The classes of a data set, and the way from its masks' values and colours to them."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from mbaops.data import codes
from mbaops.errors import InputError
from mbaops.models.config import Color

_UNKNOWN = -1
_SIDE = re.compile(
    r"(?<![A-Za-z])(left|right|LEFT|RIGHT)(?![a-z])|(Left|Right)(?![a-z])|^[lrLR][_-]|[_-][lrLR]$"
)


def name_key(name: str) -> str:
    """What two spellings of a class's name share, such as `Traffic light` and `traffic_light`."""
    return re.sub(r"[\s_-]", "", name).casefold()


@dataclass(frozen=True)
class LabelScheme:
    """`classes` takes a code (see codes.py) to a class index or `IGNORED`.

    `ignore` is the mask value that users know as "leave this out".
    """

    names: tuple[str, ...]
    palette: tuple[Color, ...]
    classes: dict[int, int]
    ignore: int | None

    @property
    def scored(self) -> np.ndarray:
        """False for a class that only holds the place of an ignored value."""
        return np.isin(np.arange(len(self.names)), list(self.classes.values()))

    @property
    def sided(self) -> list[str]:
        """The classes whose names say left or right, which a mirrored image would not show."""
        return list(filter(_SIDE.search, self.names))

    def encode(self, mask: np.ndarray, source: str) -> np.ndarray:
        """Class indices (H, W) as int16 for a mask's stored values or colours."""
        if mask.ndim == 2 and mask.dtype == np.uint8:
            labels = cv2.LUT(mask, self._byte_table)
        else:
            found, lengths = codes.runs(mask)
            distinct, which = np.unique(found, return_inverse=True)
            table = np.array([self.classes.get(c, _UNKNOWN) for c in distinct.tolist()], np.int16)
            labels = table[which].repeat(lengths).reshape(mask.shape[:2])
        if (labels == _UNKNOWN).any():
            raise InputError(f"{source}: now holds a value that belongs to no class")
        return labels

    def with_grey_colors(self) -> "LabelScheme":
        """The same scheme for masks that repeat each value in red, green and blue."""
        greys = {c: index for v, index in self.classes.items() for c in codes.spellings(v)[1:]}
        return replace(self, classes=self.classes | greys)

    @cached_property
    def _byte_table(self) -> np.ndarray:
        return np.array([self.classes.get(value, _UNKNOWN) for value in range(256)], np.int16)
