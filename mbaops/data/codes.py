"""One integer for whatever a mask's pixel holds: its value, or its colour plus an offset."""

import numpy as np

from mbaops.models.config import Color

_COLOR_OFFSET = 1 << 30
# Stands for pixels that a file itself marks as unlabelled, such as NaN. They are always ignored.
NO_DATA = -_COLOR_OFFSET


def color_code(color: Color) -> int:
    return _COLOR_OFFSET | color[0] << 16 | color[1] << 8 | color[2]


def spellings(value: int) -> list[int]:
    """The codes that a value may have: its own, and that of the grey at its level."""
    return [value, color_code((value, value, value))] if 0 <= value < 256 else [value]


def is_color(code: int) -> bool:
    return code >= _COLOR_OFFSET


def color_of(code: int) -> Color:
    return code >> 16 & 255, code >> 8 & 255, code & 255


def is_grey(code: int) -> bool:
    return is_color(code) and len(set(color_of(code))) == 1


def to_text(code: int) -> str:
    return f"#{code - _COLOR_OFFSET:06x}" if is_color(code) else str(code)


def from_text(text: str) -> int:
    return _COLOR_OFFSET + int(text[1:], 16) if text.startswith("#") else int(text)


def describe(code: int) -> str:
    if code == NO_DATA:
        return "pixels marked as unlabelled"
    return f"colour {color_of(code)} {to_text(code)}" if is_color(code) else f"value {code}"


def of_pixels(mask: np.ndarray) -> np.ndarray:
    """The codes (H, W) of a mask of values or of colours."""
    if mask.ndim == 2:
        return mask
    codes = np.full(mask.shape[:2], _COLOR_OFFSET >> 24, np.int32)
    for channel in range(3):
        codes <<= 8
        codes |= mask[..., channel]
    return codes


def runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and lengths of a mask's runs of equal pixels, which are far fewer than pixels."""
    codes = of_pixels(mask).ravel()
    ends = np.append(np.flatnonzero(codes[1:] != codes[:-1]), codes.size - 1)
    return codes[ends], np.diff(ends, prepend=-1)


def count(mask: np.ndarray) -> dict[int, int]:
    """The number of pixels that hold each code."""
    codes, lengths = runs(mask)
    distinct, which = np.unique(codes, return_inverse=True)
    totals = np.bincount(which, lengths).astype(np.int64)
    return dict(zip(distinct.tolist(), totals.tolist(), strict=True))
