"""Black-and-white masks whose edges were blurred by resizing or by JPEG compression."""

import cv2
import numpy as np

_DARK, _LIGHT = 64, 192
# A blurred edge has both black and white within this window. A flat area fills the window, which
# is larger than the blocks of a JPEG file.
_WINDOW = np.ones((11, 11), np.uint8)
_FEWEST_SOFT_LEVELS = 5
_MOST_ODD_PIXELS = 8
_LEAST_SHARP_SHARE = 0.75


def sharpened(values: np.ndarray, is_lossy: bool) -> np.ndarray | None:
    """The mask as 0 and 255, if it shows only black and white and the blur between them.

    `values` is uint8, grey or RGB. A lossless file must show that it was blurred, as its values
    could otherwise be class ids.
    """
    grey = np.ascontiguousarray(values if values.ndim == 2 else values[..., 1])
    if not is_lossy and not _has_ramps(values, grey):
        return None
    lowest, highest = (grey, grey) if values.ndim == 2 else (values.min(2), values.max(2))
    is_dark, is_light = highest < _DARK, lowest >= _LIGHT
    if (values.any() and not is_light.any()) or (is_dark | is_light).mean() < _LEAST_SHARP_SHARE:
        return None

    def near(pixels: np.ndarray) -> np.ndarray:
        return cv2.dilate(pixels.view(np.uint8), _WINDOW).view(bool)

    is_odd = ~(is_dark | is_light | (near(is_dark) & near(is_light)))
    if cv2.medianBlur(is_odd.view(np.uint8), 3).sum() > _MOST_ODD_PIXELS:
        return None
    flat = np.flatnonzero(np.bincount(grey[cv2.erode(grey, _WINDOW) == cv2.dilate(grey, _WINDOW)]))
    blacks, whites = flat[flat < 128], flat[flat >= 128]
    if len(blacks) > 1 or (whites.size and np.ptp(whites) > 3) or not (is_lossy or flat.size):
        return None
    return (grey >= 128) * np.uint8(255)


def _has_ramps(values: np.ndarray, grey: np.ndarray) -> bool:
    if not cv2.inRange(grey, np.array(128), np.array(254)).any():
        return False
    if values.ndim == 3 and not (values == grey[..., None]).all():
        return False
    counts = np.bincount(grey.ravel())
    return bool(np.count_nonzero(counts) >= _FEWEST_SOFT_LEVELS and counts[1:128].any())
