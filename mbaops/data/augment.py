"""Random zoom, crop, flips, turns and colour change. Only the kept pixels are resampled."""

from collections.abc import Sequence

import cv2
import numpy as np

from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import Augmentation
from mbaops.data.resizing import resize_labels

_PHOTO_GREY = (124, 116, 104)
_LUMA = np.array([0.299, 0.587, 0.114])
# Some of OpenCV's methods of resizing take no more bands.
_BANDS_AT_ONCE = 4


def augment(
    image: np.ndarray,
    labels: np.ndarray | None,
    size: tuple[int, int],
    settings: Augmentation,
    random: np.random.Generator,
    *,
    centre: tuple[int, int] | None = None,
    fill: Sequence[float] | None = None,
    spread: Sequence[float] | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """A crop of `size` from an image (H, W, bands) on the scale 0 to 255, and its labels.

    Where the crop reaches past the image, its bands are `fill`, or grey, and its labels are
    ignored. The pixel `centre` lands in the middle half of the crop, or as near as the image's edge
    allows. Without labels the class belongs to the whole image, which is first resized to `size`.
    Images that are not photos come with `spread`, each band's deviation around its `fill`.
    """
    turns = int(random.integers(4)) if settings.quarter_turns else 0
    size = (size[1], size[0]) if turns % 2 else size
    if labels is None and image.shape[:2] != size:
        shrinks = image.shape[0] >= size[0] and image.shape[1] >= size[1]
        image = _resample(image, size, cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
    scale = random.uniform(*settings.scale)
    row, column = centre or (None, None)
    rows, top, bottom = _place(image.shape[0], size[0], scale, settings.shift, row, random)
    columns, left, right = _place(image.shape[1], size[1], scale, settings.shift, column, random)
    inner = (size[0] - top - bottom, size[1] - left - right)
    mirrored = settings.flip and random.random() < 0.5
    upside_down = settings.vertical_flip and random.random() < 0.5

    def arranged(pixels: np.ndarray, padding: int | Sequence[float]) -> np.ndarray:
        if mirrored:
            pixels = cv2.flip(pixels, 1).reshape(pixels.shape)
        if inner != size:
            padded = np.empty((*size, *pixels.shape[2:]), pixels.dtype)
            padded[:] = np.full((size[1], *pixels.shape[2:]), padding, pixels.dtype)
            padded[top : top + inner[0], left : left + inner[1]] = pixels
            pixels = padded
        return np.ascontiguousarray(np.rot90(pixels[::-1] if upside_down else pixels, turns))

    image = _resample(image[rows, columns], inner, cv2.INTER_LINEAR)
    if fill is None:
        fill = _PHOTO_GREY if image.shape[2] == 3 else _PHOTO_GREY[:1]
    if settings.color:
        factors = random.uniform(1 - settings.color, 1 + settings.color, 3)
        if spread is None and image.shape[2] == 3:
            image = _change_colors(image, *factors)
        else:
            image = _change_bands(
                image, factors[0], factors[1], fill, fill if spread is None else spread
            )
    image = arranged(image, np.rint(fill).tolist() if image.dtype == np.uint8 else fill)
    if labels is None:
        return image, None
    return image, arranged(resize_labels(labels[rows, columns], inner), IGNORED)


def _place(
    length: int,
    crop: int,
    scale: float,
    shift: int,
    centre: int | None,
    random: np.random.Generator,
) -> tuple[slice, int, int]:
    """Along one axis: the source pixels under the crop, and the padding before and after them."""
    scaled = max(1, round(length * scale))
    shift = min(shift, min(scaled, crop) - 1)
    least, most = min(0, scaled - crop) - shift, max(0, scaled - crop) + shift
    if centre is not None:
        middle = int((centre + 0.5) * scaled / length) - crop // 2
        least, most = np.clip([middle - crop // 4, middle + crop // 4], least, most)
    start = int(random.integers(least, most + 1))
    first, last = max(0, start), min(scaled, start + crop)
    source_first = min(round(first * length / scaled), length - 1)
    source_last = max(round(last * length / scaled), source_first + 1)
    return slice(source_first, source_last), first - start, start + crop - last


def _resample(image: np.ndarray, size: tuple[int, int], method: int) -> np.ndarray:
    groups = [
        cv2.resize(image[..., first : first + _BANDS_AT_ONCE], size[::-1], interpolation=method)
        for first in range(0, image.shape[2], _BANDS_AT_ONCE)
    ]
    return np.atleast_3d(groups[0]) if len(groups) == 1 else np.dstack(groups)


def _change_colors(
    image: np.ndarray, brightness: float, contrast: float, saturation: float
) -> np.ndarray:
    """All three changes are linear, so they are one matrix and one pass over the pixels."""
    grey = float(_LUMA @ cv2.mean(image)[:3])
    matrix = np.empty((3, 4))
    matrix[:, :3] = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    matrix[:, 3] = brightness * (1 - contrast) * grey
    changed = cv2.transform(image, matrix)
    return changed if changed.dtype == np.uint8 else changed.clip(0, 255)


def _change_bands(
    image: np.ndarray,
    brightness: float,
    contrast: float,
    mean: Sequence[float],
    spread: Sequence[float],
) -> np.ndarray:
    """Measurements, such as 280 to 290 kelvin, change only in proportion to their deviation."""
    shift = (1 - contrast) * np.array(mean) + (brightness - 1) * np.array(spread)
    changed = (image * np.float32(contrast) + shift.astype(np.float32)).clip(0, 255)
    return changed.round().astype(np.uint8) if image.dtype == np.uint8 else changed
