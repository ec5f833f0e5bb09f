"""From an image's stored bands to the pixels that a model takes, and from those to a picture.

Pixels are (H, W, in_channels) on the scale 0 to 255: uint8 if the image is, and else float32.
"""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from mbaops.data.rasters import (
    MAX_PIXELS,
    Raster,
    as_picture,
    naming,
    raster_of,
    read_picture,
    upright,
)
from mbaops.errors import InputError
from mbaops.models.config import Preprocessing

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

# Programs write these for missing pixels, often without saying so.
NO_DATA_VALUES = (-32768, -32767, -9999)
# So is any value of this magnitude or more, such as the least float32.
LARGEST_VALUE = 1e30
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Lossy compression tints a grey picture by a few levels.
_GREY_TOLERANCE = 4
# Sentinel-2's products have 12 or 13 bands, of which these are red, green and blue.
_COLOR_BANDS = {1: [0, 0, 0], 2: [0, 1, 1], 12: [3, 2, 1], 13: [3, 2, 1]}
_LEAST_SPREAD = 64


class Pixels(NamedTuple):
    """`missing` (H, W) marks where no band has data, if anywhere. There `values` hold the mean."""

    values: np.ndarray
    missing: np.ndarray | None


def read_pixels(image: ImageLike, preprocessing: Preprocessing) -> Pixels:
    """The upright pixels of a file, a PIL image, or an array that holds what a file would."""
    if isinstance(image, str | os.PathLike):
        raster = upright(read_picture(Path(image)))
        with naming(Path(image)):
            return pixels_of(raster, preprocessing)
    if isinstance(image, Image.Image):
        return pixels_of(upright(as_picture(raster_of(image))), preprocessing)
    return pixels_of(_array_raster(image, preprocessing), preprocessing)


def pixels_of(raster: Raster, preprocessing: Preprocessing) -> Pixels:
    """As `read_pixels`, for an image that has been read."""
    channels = preprocessing.in_channels
    bands, gaps = real_bands(raster, channels)
    if not is_strict(preprocessing):
        if bands.shape[2] > 3:
            message = f"of images with {bands.shape[2]} bands, the first 3 are used"
            warnings.warn(message, stacklevel=3)
        if gaps is not None and bands.dtype != np.uint8:
            bands = np.where(gaps & ~((bands >= 0) & (bands < LARGEST_VALUE)), 0, bands)
        bands, gaps = bands[..., :1] if raster.has_alpha and bands.shape[2] == 2 else bands, None
    elif fault := band_fault(bands, channels, preprocessing.max_bands or channels):
        raise InputError(fault)
    bands, gaps = select(bands, gaps, channels)
    if bands.dtype != np.uint8:
        bands = _scaled(bands if gaps is None else np.where(gaps, 0, bands), preprocessing)
    if gaps is None:
        return Pixels(np.ascontiguousarray(bands), None)
    mean = mean_pixel(preprocessing)
    mean = (mean.round() if bands.dtype == np.uint8 else mean).astype(bands.dtype)
    return Pixels(np.where(gaps, mean, bands), all_missing(gaps))


def is_strict(preprocessing: Preprocessing) -> bool:
    """False for an RGB model that does not record its images' bands, such as an imported one.

    It takes the first three bands of any image, and knows nothing of missing pixels.
    """
    return preprocessing.max_bands is not None or preprocessing.in_channels != 3


def mean_pixel(preprocessing: Preprocessing) -> np.ndarray:
    """The pixel that normalising turns into zeros."""
    mean = 255 * np.array(preprocessing.mean, np.float32)
    return mean[::-1] if preprocessing.channel_order == "bgr" else mean


def real_bands(raster: Raster, channels: int | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The bands without alpha, and where they have no data: (H, W, bands or 1), or None.

    Programs call the last of two or four bands alpha, whatever it holds. It counts as a band if it
    looks like one, or if it is not wholly opaque and a model of `channels` needs it.
    """
    bands, gaps = raster.bands, []
    if raster.has_alpha:
        alpha = bands[..., -1:]
        is_clear, is_opaque = alpha == 0, alpha == _opaque(alpha)
        is_needed = channels == bands.shape[2]
        # A tile that is white in every band does not show what its last band is.
        if is_opaque.all() and not (is_needed and (bands == alpha).all()):
            bands = bands[..., :-1]
        elif not is_needed and not _looks_like_a_band(alpha, is_clear, is_opaque):
            bands = bands[..., :-1]
            # Some programs leave the alpha of a whole picture at 0.
            gaps += [] if is_clear.all() and bands.any() else [is_clear]
    if raster.valid is not None:
        gaps.append(~raster.valid[..., None])
    if raster.no_data is not None:
        is_marked = bands == raster.no_data
        # A pixel that is black or white in only some bands is a real one.
        is_usual = raster.no_data == 0 or bands.dtype == np.uint8
        gaps.append(is_marked.all(2, keepdims=True) if is_usual else is_marked)
    if bands.dtype.kind != "u":
        low, high = float(bands.min()), float(bands.max())
        if not max(NO_DATA_VALUES) < low <= high < LARGEST_VALUE:
            is_number = np.abs(bands.astype(np.float64)) < LARGEST_VALUE
            gaps.append(np.isin(bands, NO_DATA_VALUES) | ~is_number)
    gaps = [gap for gap in gaps if gap.any()]
    return bands, np.logical_or.reduce(np.broadcast_arrays(*gaps)) if gaps else None


def all_missing(gaps: np.ndarray | None) -> np.ndarray | None:
    """The pixels (H, W) that lack every band, or None if there are none."""
    missing = None if gaps is None else gaps.min(2)
    return missing if missing is not None and missing.any() else None


def band_fault(bands: np.ndarray, channels: int, most: int) -> str | None:
    """Why a model of `channels`, which was trained on up to `most` bands, cannot take these."""
    count = bands.shape[2]
    if channels <= count <= most or (count, channels) == (1, 3):
        return None
    if (count, channels) == (3, 1):
        tint = bands.max(2) - bands.min(2)
        if not (tint > _GREY_TOLERANCE * (bands.dtype == np.uint8)).any():
            return None
    return f"the image has {describe_bands(count)}, and the model takes {describe_bands(channels)}"


def describe_bands(count: int) -> str:
    return {1: "1 band (grey)", 3: "3 bands (colour)"}.get(count, f"{count} bands")


def select(
    bands: np.ndarray, gaps: np.ndarray | None, channels: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The first `channels` bands. Grey is repeated for three, and colour becomes grey for one."""
    count = bands.shape[2]
    if count == channels:
        return bands, gaps
    if channels == 1 and count in (3, 4):
        gaps = None if gaps is None else gaps[..., :3].max(2, keepdims=True)
        grey = (bands[..., :3] if gaps is None else np.where(gaps, 0, bands[..., :3])) @ _LUMA
        return (grey if bands.dtype.kind == "f" else grey.round()).astype(bands.dtype)[
            ..., None
        ], gaps
    chosen = np.minimum(np.arange(channels), count - 1)
    return bands[..., chosen], gaps if gaps is None or gaps.shape[2] == 1 else gaps[..., chosen]


def to_picture(pixels: np.ndarray) -> np.ndarray:
    """The colour bands of any pixels as RGB uint8.

    Unless they are those of an 8-bit or a well exposed photo, each is stretched between its 2nd and
    98th percentile.
    """
    count = pixels.shape[2]
    colors = pixels if count == 3 else pixels.take(_COLOR_BANDS.get(count, [0, 1, 2]), axis=2)
    if pixels.dtype == np.uint8 and count <= 4:
        return colors
    step = max(1, min(pixels.shape[:2]) // 128)
    low, high = np.nanpercentile(colors[::step, ::step], (2, 98), axis=(0, 1)).astype(np.float32)
    spread = high - low
    if spread.min() < _LEAST_SPREAD:
        gain = 255 / np.where(spread > 0, spread, 255)
        colors = (colors - np.where(spread > 0, low, 0)) * gain
    return cv2.convertScaleAbs(np.nan_to_num(colors).clip(0, 255))


def _array_raster(image: object, preprocessing: Preprocessing) -> Raster:
    if not isinstance(image, np.ndarray):
        raise InputError(f"expected a path, a PIL image or an array, got {type(image).__name__}")
    bands, channels = image[..., None] if image.ndim == 2 else image, preprocessing.in_channels
    most = max(4, preprocessing.max_bands or channels)
    if bands.ndim != 3 or bands.shape[2] > most or bands.size == 0:
        raise InputError(
            f"an image array is (H, W) or (H, W, bands), and the model takes "
            f"{describe_bands(channels)}; got {image.shape}"
        )
    if bands.shape[0] * bands.shape[1] > MAX_PIXELS:
        raise InputError(f"an image of {image.shape} is over the limit of {MAX_PIXELS:,} pixels")
    # NumPy's default integers, which likely hold 8-bit values, would pass for 16-bit ones.
    is_known = bands.dtype in (np.uint8, np.uint16) or bands.dtype.kind == "f"
    is_narrow = bands.dtype.kind in "iu" and bands.itemsize < 8
    if not (is_known or (is_narrow and preprocessing.value_range)):
        raise InputError(f"an image array is uint8, uint16 or floating point, got {bands.dtype}")
    return Raster(bands, has_alpha=bands.shape[2] in (2, 4) and bands.shape[2] != channels)


def _opaque(alpha: np.ndarray) -> float:
    """The greatest value if its bits are all ones, as in 1, 255 and 4095, and else infinity."""
    top = float(alpha.max())
    return top if top >= 1 and top.is_integer() and (int(top) + 1).bit_count() == 1 else np.inf


def _looks_like_a_band(alpha: np.ndarray, is_clear: np.ndarray, is_opaque: np.ndarray) -> bool:
    """Real alpha is the same everywhere, or opaque in most pixels that are not clear."""
    is_even = alpha.min() == alpha.max()
    return not is_even and bool(2 * np.count_nonzero(is_opaque) < np.count_nonzero(~is_clear))


def _scaled(bands: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Without a range, whole numbers must lie between 0 and 65535, and others between 0 and 1."""
    default = (0, 1 if bands.dtype.kind == "f" else 65535)
    low, high = np.array(preprocessing.value_range or default, np.float32).T
    if preprocessing.value_range is None and not low <= bands.min() <= bands.max() <= high:
        raise InputError(
            f"values run from {bands.min():g} to {bands.max():g}, and the model takes "
            f"{bands.dtype} from 0 to {high:g}; rescale them"
        )
    pixels = np.subtract(bands, low, dtype=np.float32)
    pixels /= (high - low) / 255
    return pixels.clip(0, 255, out=pixels)
