"""Random zoom, crop, flip and colour change. Only the pixels that are kept are ever resampled."""

import cv2
import numpy as np

from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import Augmentation

_PADDING = (124, 116, 104)
_LUMA = np.array([0.299, 0.587, 0.114])


def augment(
    image: np.ndarray,
    labels: np.ndarray | None,
    size: tuple[int, int],
    settings: Augmentation,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray | None]:
    """A crop of `size`. Where it reaches past the image, it is grey and its labels are ignored.

    Without labels the class belongs to the whole image, which is first resized to `size`.
    """
    if labels is None and image.shape[:2] != size:
        shrinks = image.shape[0] >= size[0] and image.shape[1] >= size[1]
        method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        image = cv2.resize(image, size[::-1], interpolation=method)
    scale = random.uniform(*settings.scale)
    rows, top, bottom = _place(image.shape[0], size[0], scale, settings.shift, random)
    columns, left, right = _place(image.shape[1], size[1], scale, settings.shift, random)
    inner = (size[1] - left - right, size[0] - top - bottom)
    mirrored = settings.flip and random.random() < 0.5

    image = cv2.resize(image[rows, columns], inner, interpolation=cv2.INTER_LINEAR)
    if settings.color:
        image = _change_colors(image, *random.uniform(1 - settings.color, 1 + settings.color, 3))
    if mirrored:
        image = cv2.flip(image, 1)
    if inner != size[::-1]:
        image = cv2.copyMakeBorder(
            image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=_PADDING
        )
    if labels is None:
        return image, None

    across = _nearest(columns, inner[0])
    padded = np.full((*size, *labels.shape[2:]), IGNORED, labels.dtype)
    kept = labels.take(_nearest(rows, inner[1]), 0).take(across[::-1] if mirrored else across, 1)
    padded[top : top + inner[1], left : left + inner[0]] = kept
    return image, padded


def _place(
    length: int, crop: int, scale: float, shift: int, random: np.random.Generator
) -> tuple[slice, int, int]:
    """Along one axis: the source pixels under the crop, and the padding before and after them."""
    scaled = max(1, round(length * scale))
    shift = min(shift, min(scaled, crop) - 1)
    start = random.integers(min(0, scaled - crop) - shift, max(0, scaled - crop) + shift + 1)
    first, last = max(0, int(start)), min(scaled, int(start) + crop)
    source_first = min(round(first * length / scaled), length - 1)
    source_last = max(round(last * length / scaled), source_first + 1)
    return slice(source_first, source_last), first - int(start), int(start) + crop - last


def _nearest(source: slice, count: int) -> np.ndarray:
    """The source pixel under the centre of each of `count` pixels, as bilinear resizing has it."""
    length = source.stop - source.start
    return source.start + (2 * np.arange(count) + 1) * length // (2 * count)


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
