"""What a set's images hold in each band, and the preprocessing that follows from it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mbaops.data.options import DataOptions
from mbaops.data.pixels import band_fault, describe_bands, is_strict, select
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig, Preprocessing

# Programs write this for missing or saturated pixels, also in images of fewer than 16 bits.
_SATURATED = 65535
# Ranges that differ by this factor are of different kinds of data, such as 12 and 16 bits.
_MISFIT = 8
_MOST_SAMPLED_SIDE = 256


@dataclass(frozen=True)
class Measure:
    """One image, or several of one `kind`: "uint8", "integer" or "float".

    `extremes` (2, bands) reach to 0 at least. `sums` (4, bands) counts the real values, adds them
    and their squares, and counts the saturated ones.
    """

    kind: str
    extremes: np.ndarray
    sums: np.ndarray

    def merge(self, other: "Measure") -> None:
        np.minimum(self.extremes[0], other.extremes[0], out=self.extremes[0])
        np.maximum(self.extremes[1], other.extremes[1], out=self.extremes[1])
        np.add(self.sums, other.sums, out=self.sums)

    def widened(self, channels: int) -> "Measure":
        """Grey stands for three equal bands. Of any other band that is absent, nothing is known."""
        count = self.sums.shape[1]
        spread = np.ones((1, 3)) if (count, channels) == (1, 3) else np.eye(count, channels)
        return Measure(self.kind, self.extremes @ spread, self.sums @ spread)


def measure(
    bands: np.ndarray, gaps: np.ndarray | None, channels: int | None, white: float | None
) -> Measure:
    """Measures the bands that a model of `channels` takes. The sums may come from a sample."""
    if channels and bands.shape[2] > channels:
        bands, gaps = select(bands, gaps, channels)
    count = bands.shape[2]
    kind = "uint8" if bands.dtype == np.uint8 else "float" if bands.dtype.kind == "f" else "integer"
    extremes = np.zeros((2, count))
    if (kind, count) == ("uint8", 3):  # photos take their backbone's mean and deviation
        return Measure(kind, extremes, np.zeros((4, count)))
    step = -(-min(bands.shape[:2]) // _MOST_SAMPLED_SIDE)
    sums = np.zeros((4, count))
    for band in range(count):
        plane = bands[..., band]
        is_known = np.True_ if gaps is None else ~gaps[..., min(band, gaps.shape[2] - 1)]
        is_saturated = (plane == _SATURATED) & is_known
        is_real = is_known & ~is_saturated
        real = plane if is_real.all() else plane[is_real]
        extremes[:, band] = real.min(initial=0), real.max(initial=0)
        values = plane[::step, ::step][is_real[::step, ::step]].astype(np.float64)
        values = values.clip(max=white) if white and kind != "uint8" else values
        sums[:, band] = (
            values.size,
            values.sum(),
            (values**2).sum(),
            is_saturated[::step, ::step].sum(),
        )
    return Measure(kind, extremes, sums * step**2)


@dataclass
class BandCensus:
    """`names` lists the images by their real bands, and by whether alpha could be one more."""

    names: dict[tuple[int, bool], list[str]] = field(default_factory=lambda: defaultdict(list))
    measures: dict[tuple[str, int], Measure] = field(default_factory=dict)

    def add(self, name: str, bands: int, has_spare: bool, found: Measure, trains: bool) -> None:
        """Every image counts towards the range, but only a training image towards the mean."""
        self.names[bands, has_spare].append(name)
        found = found if trains else replace(found, sums=np.zeros_like(found.sums))
        key = found.kind, found.sums.shape[1]
        if self.measures.setdefault(key, found) is not found:
            self.measures[key].merge(found)

    @property
    def most_bands(self) -> int:
        return max((count for count, _ in self.names), default=3)

    def by_kind(self, channels: int) -> dict[str, Measure]:
        totals: dict[str, Measure] = {}
        for (kind, _), found in self.measures.items():
            found = found.widened(channels)
            if totals.setdefault(kind, found) is not found:
                totals[kind].merge(found)
        return totals

    def are_photos(self, channels: int) -> bool:
        return channels == 3 and "uint8" in self.by_kind(channels)


def require_bands(bands: np.ndarray, model: Preprocessing) -> None:
    """Refuses an image that a trained model cannot take."""
    most = model.max_bands or model.in_channels
    if is_strict(model) and (fault := band_fault(bands, model.in_channels, most)):
        raise InputError(fault)


def channels_asked(options: DataOptions, start: Preprocessing | None) -> int | None:
    """--in-channels, or that of a model to fine-tune whose training left bands out."""
    leaves_out = start and (start.max_bands or 0) > start.in_channels
    return options.in_channels or (start.in_channels if start and leaves_out else None)


def for_training(
    census: BandCensus, options: DataOptions, start: Preprocessing | None, problems: list[str]
) -> tuple[Preprocessing, bool]:
    """The preprocessing, and whether it leaves the mean and deviation to the backbone.

    A model that is fine-tuned keeps its own, as far as that suits the images.
    """
    asked, most = options.in_channels, census.most_bands
    channels = asked or (3 if start and (start.in_channels, most) == (3, 1) else most)
    for (count, has_spare), names in census.names.items():
        if count + has_spare < channels and (count, channels) != (1, 3):
            other = f"--in-channels is {asked}"
            if not asked:
                example = next(found[0] for key, found in census.names.items() if key[0] == most)
                other = f"{example} has {most}; --in-channels {count} takes {count} from each"
            problems.append(
                f"images with {describe_bands(count)}: {len(names)}, such as {names[0]}, "
                f"but {other}"
            )
    measures = census.by_kind(channels)
    if {"integer", "float"} <= measures.keys():
        problems.append("there are images of whole and of floating-point numbers; save all one way")
    own = _own_range(measures, options)
    size = options.size or (start.size if start else None)
    shared: dict[str, Any] = {"size": size, "max_bands": max(most, channels)}
    shared["value_range"] = None if own is None else _as_setting(own)
    if start and start.in_channels == channels:
        kept = _range_of(start, measures)
        if options.white_level and own is not None:
            return replace(start, **shared), False
        if own is None or _lies_within(own, kept):
            shared["value_range"] = start.value_range if own is None else _as_setting(kept)
            return replace(start, **shared), False
    if census.are_photos(channels):
        return replace(
            start if start and start.in_channels == 3 else Preprocessing(), **shared
        ), not start
    mean, std = _statistics(measures, own, channels)
    return Preprocessing(mean, std, **shared), False


def for_scoring(
    census: BandCensus,
    options: DataOptions,
    model: ModelConfig,
    notes: list[str],
    problems: list[str],
) -> Preprocessing:
    """The model's preprocessing, as in `Predictor`, unless --white-level gives another range."""
    preprocessing = model.preprocessing
    measures = census.by_kind(preprocessing.in_channels)
    own, kept = _own_range(measures, options), preprocessing.value_range
    if own is None:
        return preprocessing
    taken = _range_of(preprocessing, measures)
    if options.white_level:
        low = (taken if kept else own)[0]
        lit = np.stack([low, np.full_like(low, options.white_level, float)])
        return replace(preprocessing, value_range=_as_setting(lit))
    misfit = (
        f"the images' values run from {own.min():g} to {own.max():g}, and the model takes "
        f"{taken.min():g} to {taken.max():g}; --white-level names the value of white"
    )
    # Models that kept no `looks` kept no range either, and may have learnt from dark images.
    may_be_its_own = kept or (model.data_record and "looks" not in model.data_record)
    ratio = np.ptp(own) / np.ptp(taken)
    if ratio >= _MISFIT or (not kept and (own.min() < 0 or own.max() > taken.max())):
        problems.append(misfit)
    elif ratio * _MISFIT <= 1:
        (notes if may_be_its_own else problems).append(misfit)
    elif len(taken[0]) > 1 and "float" in measures:
        # One band in other units, or in another place, would hide behind a wider one.
        is_beyond = _excess(measures["float"].extremes, taken) > 1
        if is_beyond.any():
            low, high = taken[:, is_beyond.argmax()]
            notes.append(
                f"band {is_beyond.argmax() + 1} reaches far beyond the model's "
                f"{low:g} to {high:g}, and is clipped"
            )
    return preprocessing


def describe(census: BandCensus, preprocessing: Preprocessing) -> list[str]:
    """Notes on what becomes of images that are not 8-bit photos."""
    channels, notes = preprocessing.in_channels, []
    if channels != 3:
        notes.append(f"the model takes {describe_bands(channels)}")
    if surplus := [
        name for key, names in census.names.items() if key[0] > channels for name in names
    ]:
        fate = "colour becomes grey" if channels == 1 and census.most_bands <= 4 else ""
        fate = fate or f"any band after the first {channels} is left out"
        notes.append(f"{fate}: {len(set(surplus))} images, such as {surplus[0]}")
    if preprocessing.value_range and census.by_kind(channels).keys() - {"uint8"}:
        ranges = np.reshape(preprocessing.value_range, (-1, 2))
        shown = ", ".join(f"{low:g} to {high:g}" for low, high in ranges)
        notes.append(f"in images of more than 8 bits, black to white is {shown}")
    return notes


def _own_range(measures: dict[str, Measure], options: DataOptions) -> np.ndarray | None:
    """Black and white (2, 1 or bands), if any image is not uint8.

    Whole numbers get the range of the fewest bits that hold them. Others get 0 to 1 where that
    fits, and a range for each band where the bands differ widely.
    """
    found = measures.get("float") or measures.get("integer")
    if found is None:
        return None
    spans = np.ptp(found.extremes, axis=0)
    if found.kind == "float" and spans.min() * _MISFIT < spans.max() and not options.white_level:
        low, high = found.extremes
    else:
        low, high = found.extremes.min(keepdims=True)[0], found.extremes.max(keepdims=True)[0]
    if options.white_level:
        high = np.array([options.white_level], float)
    elif found.kind == "integer":
        high = np.array([2.0 ** max(8, int(high[0]).bit_length()) - 1])
    else:
        high = np.where((high == low) | ((high > 1 / _MISFIT) & (high < 1)), 1, high)
    return np.stack([low, high])


def _range_of(model: Preprocessing, measures: dict[str, Measure]) -> np.ndarray:
    """The black and white (2, 1 or bands) that a model gives to the images."""
    pairs = model.value_range or (0, 1 if "float" in measures else _SATURATED)
    return np.array(pairs, float).T.reshape(2, -1)


def _excess(own: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """How far each band's values reach past a model's range, in units of that range."""
    return np.maximum(kept[0] - own[0], own[1] - kept[1]) / (kept[1] - kept[0])


def _lies_within(own: np.ndarray, kept: np.ndarray) -> bool:
    """Whether `kept` suits the images. Floating-point extremes vary a little between sets."""
    return bool(_excess(own, kept).max() <= 1 / _MISFIT < np.ptp(own) / np.ptp(kept))


def _as_setting(bounds: np.ndarray) -> Any:
    pairs = tuple(map(tuple, bounds.T.tolist()))
    return pairs[0] if len(pairs) == 1 else pairs


def _statistics(
    measures: dict[str, Measure], bounds: np.ndarray | None, channels: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each band's mean and deviation on the scale 0 to 1. A constant band gets the deviation 1."""
    count, total, squares = np.zeros((3, channels))
    for kind, found in measures.items():
        low, high = (0, 255) if kind == "uint8" or bounds is None else bounds
        real, first, second, saturated = found.sums
        count += real + saturated
        total += (first - real * low) / (high - low) + saturated
        squares += (second - 2 * low * first + real * low**2) / (high - low) ** 2 + saturated
    mean = total / count.clip(min=1)
    std = np.sqrt((squares / count.clip(min=1) - mean**2).clip(min=0))
    return tuple(mean.tolist()), tuple(np.where(std > 1e-6 * mean, std, 1).tolist())
