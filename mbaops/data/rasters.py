"""Decoding an image file to the bands and values that it stores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image

from mbaops.errors import InputError
from mbaops.extras import MissingExtraError, require

MAX_PIXELS = 170_000_000
# GDAL may keep the mask band of x.tif in x.tif.msk.
MASK_BAND_SUFFIX = ".msk"
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels; cut it into tiles"
_STACK = "is a stack of several images; save each as a file of its own"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NODATA = 42113
_MOST_BANDS = 16


@dataclass(frozen=True)
class Raster:
    """`bands` is (H, W, bands) in the file's own type, and `orientation` makes it upright.

    Where there is a `palette` (colours, 3), the first band holds its indices. `has_alpha` says
    that the file calls its last band alpha. `maximum` is the value of white where the file states
    one that its type does not imply, and `no_data` is the value that marks missing pixels.
    `valid` (H, W) is GDAL's mask band, which is false at missing pixels.
    """

    bands: np.ndarray
    orientation: int = 1
    has_alpha: bool = False
    palette: np.ndarray | None = None
    maximum: int | None = None
    no_data: float | None = None
    is_lossy: bool = False
    valid: np.ndarray | None = None


def read_raster(path: Path) -> Raster:
    """Any failure is an `InputError` that names the file."""
    with naming(path), path.open("rb") as file:
        if is_tiff(file):
            raster, sidecar = _read_tiff(file), path.with_name(path.name + MASK_BAND_SUFFIX)
            if not sidecar.is_file():
                return raster
            valid = read_raster(sidecar).bands.max(2) > 0
            if valid.shape != raster.bands.shape[:2]:
                raise InputError(f"has another size than its mask band, {sidecar.name}")
            return replace(raster, valid=valid)
        with Image.open(file) as image:
            _check_size(image.height, image.width)
            # A phone's JPEG (MPO) has further views, but one main image.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise InputError(_STACK)
            return _read_with_pillow(image, path)


def raster_of(image: Image.Image) -> Raster:
    """The raster of an image that Pillow has opened."""
    if image.mode not in ("L", "LA", "P", "PA", "RGB", "RGBA", "F") and image.mode[0] != "I":
        image = image.convert("L" if image.mode == "1" else "RGB")
    return Raster(
        np.atleast_3d(np.array(image)),
        _orientation(image.getexif().get(ExifTags.Base.Orientation)),
        has_alpha=image.mode.endswith("A"),
        palette=_pillow_palette(image),
        is_lossy=image.format in ("JPEG", "MPO"),
    )


def read_picture(path: Path) -> Raster:
    """An image's bands in the file's own type and order."""
    return as_picture(read_raster(path))


def as_picture(raster: Raster) -> Raster:
    """Applies a palette, and stretches values that have a stated maximum to their type's range."""
    bands = raster.bands
    if raster.palette is not None:
        colors = raster.palette.take(bands[..., 0], 0, mode="clip")
        valid = raster.valid if raster.no_data is None else bands[..., 0] != raster.no_data
        return Raster(colors, raster.orientation, valid=valid)
    if raster.maximum:
        bands = np.rint(bands * (np.iinfo(bands.dtype).max / raster.maximum)).astype(bands.dtype)
    return replace(raster, bands=bands, maximum=None)


def upright(raster: Raster) -> Raster:
    bands = turn(raster.bands, raster.orientation)
    valid = None if raster.valid is None else turn(raster.valid, raster.orientation)
    return replace(raster, bands=bands, valid=valid, orientation=1)


def turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation (1 to 8) to an array whose first axes are rows and columns."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def read_palette(path: Path) -> np.ndarray | None:
    """As `read_raster(path).palette`, from the file's header alone."""
    with naming(path), path.open("rb") as file:
        if is_tiff(file):
            with open_tiff(file) as tiff:
                return _tiff_palette(tiff.pages.first)
        with Image.open(file) as image:
            return _pillow_palette(image)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns a failure inside the block into an `InputError` that names the file."""
    try:
        yield
    except (MissingExtraError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: {_TOO_LARGE}") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: cannot be read as an image (unknown format)") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:  # each codec has errors of its own
        raise InputError(f"{path}: cannot be read as an image ({error})") from error


def _check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width * max(bands, 4) > MAX_PIXELS * 4:
        raise InputError(f"{width}x{height} is {_TOO_LARGE}")


def _orientation(tag: Any) -> int:
    return int(tag) if tag in range(1, 9) else 1


def _pillow_palette(image: Image.Image) -> np.ndarray | None:
    if image.mode not in ("P", "PA"):
        return None
    return np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)


def _read_with_pillow(image: Any, path: Path) -> Raster:
    """Pillow cuts 16-bit colour to 8 bits, and stretches a PGM or PPM file to its type's range."""
    maximum = None
    if image.format == "PPM" and image.mode != "1" and image.tile[0].codec_name != "raw":
        maximum = image.tile[0].args[-1]
    is_deep_png = image.format == "PNG" and ";16" in str(image.tile) and image.mode[:3] == "RGB"
    if is_deep_png or (maximum or 0) > 255:
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise OSError("its 16-bit data is damaged")
        bands = np.atleast_3d(pixels)
        order = [2, 1, 0, 3][: bands.shape[2]] if bands.shape[2] > 1 else [0]
        tag = image.getexif().get(ExifTags.Base.Orientation)
        return Raster(bands[..., order], _orientation(tag), len(order) == 4, maximum=maximum)
    raster = raster_of(image)
    if maximum:
        return Raster(np.rint(raster.bands * (maximum / 255)).astype(np.uint8), maximum=maximum)
    return raster


def is_tiff(file: BinaryIO) -> bool:
    signature = file.read(4)
    file.seek(0)
    return signature in _TIFF_SIGNATURES


def open_tiff(file: BinaryIO) -> Any:
    require("train", "tifffile", "imagecodecs")
    import tifffile

    return tifffile.TiffFile(file, name="image.tif")


def _read_tiff(file: BinaryIO) -> Raster:
    with open_tiff(file) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        # Smaller pages are previews, and GDAL may add a page that masks the first.
        if any(s.shape == series.shape and not s.keyframe.is_mask for s in tiff.series[1:]):
            raise InputError(_STACK)
        order = _axes_of_image(series.axes, series.shape)
        _check_size(*(series.shape[axis] for axis in order[:3]))
        bands = series.asarray().transpose(order)
        bands = bands.reshape(*bands.shape[:2], -1)
        masks = (s.keyframe for s in tiff.series[1:] if s.keyframe.is_mask)
        valid = next((mask.asarray() > 0 for mask in masks if mask.shape == bands.shape[:2]), None)
        palette = _tiff_palette(page)
        orientation, no_data = map(page.tags.valueof, (ExifTags.Base.Orientation, GDAL_NODATA))

    if bands.dtype.kind not in "buif":
        raise InputError(f"holds {bands.dtype} values")
    is_packed = bands.dtype.kind == "u" and page.bitspersample < 8 and palette is None
    maximum = 2**page.bitspersample - 1 if is_packed else None
    if bands.dtype == bool:
        bands = bands * np.uint8(255 if palette is None else 1)
    is_jpeg = "JPEG" in page.compression.name
    match page.photometric.name:
        case "MINISWHITE" if bands.dtype == np.uint8 and bands.shape[2] == 1:
            bands = (maximum or 255) - bands
        case "SEPARATED" | "YCBCR" as space if space == "SEPARATED" or not is_jpeg:
            mode, count = ("CMYK", 4) if space == "SEPARATED" else ("YCbCr", 3)
            levels = (bands[..., :count] >> 8 * (bands.itemsize - 1)).astype(np.uint8)
            image = Image.frombytes(mode, bands.shape[1::-1], levels.tobytes())
            return Raster(np.array(image.convert("RGB")), _orientation(orientation))
        case "MINISWHITE" | "MINISBLACK" | "RGB" | "PALETTE" | "YCBCR":
            pass
        case space:
            raise InputError(f"has the colour space {space}; save it as RGB")
    return Raster(
        bands,
        _orientation(orientation),
        has_alpha=bands.shape[2] > 1 and any(page.extrasamples[-1:]),
        palette=palette,
        maximum=maximum,
        no_data=None if no_data is None else float(no_data),
        is_lossy=page.compression.name in ("JPEG", "OJPEG"),
        valid=valid,
    )


def _axes_of_image(axes: str, shape: tuple[int, ...]) -> list[int]:
    """The axes of the rows, the columns and the bands, and then any that have the length 1."""
    # tifffile and scikit-image write an array (H, W, bands) as a page for each row.
    if axes == "QYX" and shape[2] <= _MOST_BANDS < min(shape[:2]):
        return [0, 1, 2]
    others = [axis for axis, name in enumerate(axes) if name not in "YX"]
    long = [axes[axis] for axis in others if shape[axis] > 1]
    if long not in ([], ["S"], ["C"]):
        raise InputError(_STACK)
    return [axes.index("Y"), axes.index("X"), *sorted(others, key=lambda axis: -shape[axis])]


def _tiff_palette(page: Any) -> np.ndarray | None:
    if page.photometric.name != "PALETTE":
        return None
    return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
