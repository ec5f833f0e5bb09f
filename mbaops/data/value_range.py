"""The stored values that are black and white, in a set of images of more than 8 bits."""

import numpy as np

from mbaops.data.images import ValueRange

# Programs write these for missing or saturated pixels, often without saying so.
_MARKERS = (-32768, -32767, -9999, 65535)
# Ranges that differ by this factor are of different kinds of data, such as 12 and 16 bits.
_MISFIT = 8


def extremes(bands: np.ndarray) -> ValueRange:
    """The least and the greatest real value of the bands that are used, and always around 0."""
    used = bands[..., :3]
    low, high = used.min(), used.max()
    if low in _MARKERS or high in _MARKERS:
        used = used[~np.isin(used, _MARKERS)]
        low, high = used.min(initial=0), used.max(initial=0)
    return min(float(low), 0.0), max(float(high), 0.0)


def covering(found: ValueRange, is_float: bool) -> ValueRange:
    """The range of the fewest bits that hold whole numbers; for others, 0 to 1 where that fits."""
    low, high = found
    if not is_float:
        return low, float(2 ** max(8, int(high).bit_length()) - 1)
    return low, 1.0 if high == 0 or 1 / _MISFIT < high <= 1 else high


def is_too_dark(own: ValueRange, used: ValueRange) -> bool:
    """Whether images of the range `own` are nearly black when they are scaled by `used`."""
    return own[1] * _MISFIT <= used[1]


def is_too_bright(own: ValueRange, used: ValueRange) -> bool:
    return is_too_dark(used, own)
