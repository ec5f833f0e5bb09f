"""Pictures of a mask over its image."""

from collections.abc import Sequence

import cv2
import numpy as np

from mbaops.data.pixels import to_picture
from mbaops.models.config import Color


def overlay(image: np.ndarray, mask: np.ndarray, palette: Sequence[Color]) -> np.ndarray:
    """Half image and half class colour, as RGB uint8.

    `image` is (H, W, C) on the scale 0 to 255. `mask` is (H, W) class ids, of which those
    outside the palette stay unpainted, or (classes, H, W) booleans, which are painted in turn.
    """
    image = to_picture(image)
    if mask.ndim == 3:
        for present, color in zip(mask, palette, strict=True):
            image = overlay(image, np.logical_not(present).view(np.uint8), [color])
        return image

    if mask.dtype == np.uint8:
        table = np.zeros((256, 1, 3), np.uint8)
        table[: len(palette), 0] = palette[:256]
        colors = cv2.applyColorMap(mask, table)
    else:
        colors = np.asarray(palette, np.uint8).take(mask, axis=0, mode="clip")
    picture = cv2.addWeighted(image, 0.5, colors, 0.5, 0, dst=colors)
    unpainted = (mask < 0) | (mask >= len(palette))
    return cv2.copyTo(image, unpainted.view(np.uint8), picture)
