"""Masks whose values would pass for class ids, where no class file says what they are."""

import cv2
import numpy as np

from mbaops.data import codes
from mbaops.data.options import ExifPolicy
from mbaops.data.survey import Survey

_FEWEST_BLENDS, _LEAST_LEVEL = 4, 16
_FEWEST_OBJECTS, _MANY_OBJECTS = 4, 16
_MASKS_INSPECTED = 8


def smoothed(survey: Survey, exif: ExifPolicy) -> str | None:
    """A problem if most values occur only in thin lines, as the blends between two classes do."""
    if len(survey.holders) < 4:
        return None
    solid: set[int] = set()
    for sample in set(survey.largest_in.values()):
        values = codes.of_pixels(sample.read(exif)[1])
        if min(values.shape) >= 3:
            windows = np.lib.stride_tricks.sliding_window_view(values, (3, 3))
            centres = windows[..., 1, 1]
            is_flat = np.logical_and.reduce(
                [windows[..., i, j] == centres for i, j in np.ndindex(3, 3)]
            )
            solid.update(np.unique(centres[is_flat]).tolist())
    thin = sorted(survey.holders.keys() - solid)
    # A few thin classes are common among small ids, but not between grey levels.
    are_levels = all(_LEAST_LEVEL <= value < max(solid, default=0) <= 255 for value in thin)
    if len(solid) < 2 or len(thin) < max(0 if are_levels else _FEWEST_BLENDS, len(solid)):
        return None
    return (
        f"{survey.largest_in[thin[0]].label_source}: {codes.describe(thin[0])} and {len(thin) - 1} "
        "more occur only along edges, so the masks were smoothed or compressed; export them again "
        "with nearest-neighbour resizing, or pass --classes if these are classes"
    )


def numbered_objects(survey: Survey, ids: list[int], exif: ExifPolicy) -> str | None:
    """A problem if the masks give each object a number of its own, as Cellpose's do.

    Then each number is in one piece, and they count up from 1 in each mask or run through the set.
    """
    ids = [value for value in ids if value > 0]
    if len(ids) < _FEWEST_OBJECTS:
        return None
    holders = [set(survey.holders_of(value)) for value in ids]
    counts_up = ids[-1] == len(ids) and all(map(set.issuperset, holders, holders[1:]))
    varies = len(set(map(len, holders))) > (1 if len(ids) > 2 * _FEWEST_OBJECTS else 2)
    samples = sorted(
        set.union(*holders), key=lambda sample: (sample not in holders[-1], sample.name)
    )
    runs_through = max(map(len, holders)) == 1 and 3 <= len(samples) <= len(ids) / 2
    if not (runs_through or (counts_up and (varies or len(ids) >= _MANY_OBJECTS))):
        return None
    is_whole = []
    for sample in samples[:_MASKS_INSPECTED]:
        values = np.atleast_3d(sample.read(exif)[1])[..., 0]
        for value in np.intersect1d(values, ids)[:_MANY_OBJECTS]:
            is_whole.append(cv2.connectedComponents((values == value).view(np.uint8))[0] == 2)
    if np.mean(is_whole) < 0.9:
        return None
    return (
        f"{samples[0].label_source}: seems to number each object, as an instance mask does. Pass "
        f"--binary to make all objects one class, or --classes {ids[-1] + 1} if these are classes"
    )
