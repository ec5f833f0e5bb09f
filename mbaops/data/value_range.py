"""The stored values that are black and white, in a set of images of more than 8 bits."""

import numpy as np

from mbaops.data.images import ValueRange
from mbaops.data.options import DataOptions
from mbaops.models.config import ModelConfig

# The extremes of the images that are not uint8, by whether they are floating point.
Extremes = dict[bool, ValueRange]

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


def for_training(
    found: Extremes, options: DataOptions, start: ModelConfig | None
) -> ValueRange | None:
    """A model that is fine-tuned keeps its range, if that suits the images."""
    own, kept = _own(found, options), start.preprocessing.value_range if start else None
    if own and kept and not options.white_level:
        is_suited = kept[0] <= own[0] and own[1] <= kept[1] < own[1] * _MISFIT
        return kept if is_suited else own
    return own


def for_scoring(
    found: Extremes, options: DataOptions, model: ModelConfig, notes: list[str], problems: list[str]
) -> ValueRange | None:
    """The model's range, as in `Predictor`, unless --white-level gives another."""
    own, kept = _own(found, options), model.preprocessing.value_range
    if own is None:
        return kept
    if options.white_level:
        return (kept or own)[0], own[1]
    low, high = kept or (0, 1 if True in found else 65535)
    misfit = (
        f"the images' values run from {own[0]:g} to {own[1]:g}, and the model takes {low:g} to "
        f"{high:g}; --white-level names the value of white"
    )
    # Models that kept no `looks` kept no range either, and may have learnt from dark images.
    may_be_its_own = kept or (model.data_record and "looks" not in model.data_record)
    if own[1] >= high * _MISFIT or (not kept and (own[0] < low or own[1] > high)):
        problems.append(misfit)
    elif own[1] * _MISFIT <= high:
        (notes if may_be_its_own else problems).append(misfit)
    return kept


def _own(found: Extremes, options: DataOptions) -> ValueRange | None:
    """The range of the fewest bits that hold whole numbers; for others, 0 to 1 where that fits."""
    if not found:
        return None
    is_float, (low, high) = next(iter(found.items()))
    if not is_float:
        high = 2 ** max(8, int(high).bit_length()) - 1
    elif high == 0 or 1 / _MISFIT < high < 1:
        high = 1
    return low, float(options.white_level or high)
