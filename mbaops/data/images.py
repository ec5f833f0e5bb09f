"""Finding image files, and reading them as pictures or as masks."""

import os
from collections.abc import Set
from pathlib import Path

import numpy as np

from mbaops.data import codes
from mbaops.data.pixels import ImageLike, read_pixels
from mbaops.data.rasters import MAX_PIXELS as MAX_PIXELS
from mbaops.data.rasters import Raster, naming, read_raster, turn
from mbaops.data.soft_masks import sharpened
from mbaops.errors import InputError
from mbaops.models.config import Preprocessing

# Pillow cannot read HEIF by itself. Such photos are listed so that they are reported, not missed.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
_LEFTOVERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def list_images(
    folder: Path,
    recursive: bool = False,
    suffixes: Set[str] | None = IMAGE_SUFFIXES,
    skipped: Set[Path] = frozenset(),
) -> list[Path]:
    """The images in a folder, sorted, but for hidden ones and those in the `skipped` folders.

    With None for `suffixes`, files of every kind are listed, and folders that cannot be opened.
    """
    # Skipping the folders on the way here ends any loop of symbolic links.
    skipped = {*skipped, folder.resolve()}
    found = []
    for entry in sorted(folder.iterdir()):
        is_wanted = suffixes is None or entry.suffix.lower() in suffixes
        if is_wanted and entry.name[0] != "." and not entry.is_dir():
            found.append(entry)
        elif recursive and is_visible_folder(entry) and entry.resolve() not in skipped:
            is_closed = suffixes is None and not os.access(entry, os.R_OK | os.X_OK)
            found += [entry] if is_closed else list_images(entry, recursive, suffixes, skipped)
    return found


def absolute(path: Path) -> Path:
    """Links stay unresolved: a file's labels and results go by the link, not by its target."""
    return Path(os.path.normpath(path.absolute()))


def is_visible_folder(path: Path) -> bool:
    """Whether this is a folder of the user's, and not one that an archiver or editor left."""
    return not path.name.startswith(".") and path.name not in _LEFTOVERS and path.is_dir()


def read_image(source: ImageLike) -> np.ndarray:
    """An upright RGB array (H, W, 3) on the scale 0 to 255. `read_pixels` reads for any model."""
    return read_pixels(source, Preprocessing()).values


def read_mask(path: str | Path) -> np.ndarray:
    """A mask's stored values: (H, W) for grey and palette files, (H, W, 3) for colour files."""
    return turn(*read_stored_mask(Path(path)))


def read_stored_mask(path: Path, by_color: bool = False) -> tuple[np.ndarray, int]:
    """As `read_mask`, in the order of the file, with its EXIF orientation.

    `by_color` gives a palette's colours in place of its indices.
    """
    raster = read_raster(path)
    with naming(path):
        values = _mask_values(raster)
        if raster.palette is not None:
            values = raster.palette.take(values, 0, mode="clip") if by_color else values
        elif raster.has_alpha:
            _refuse_hidden_paint(values, raster.bands[..., -1] > 0)
        if raster.palette is None and values.dtype == np.uint8:
            sharp = sharpened(values, raster.is_lossy)
            if sharp is None and raster.is_lossy:
                raise InputError(
                    "is not only black and white, and JPEG compression changes class ids and "
                    "colours; export masks as PNG"
                )
            values = values if sharp is None else sharp
    return values, raster.orientation


def looks_like_mask(path: Path) -> bool:
    """Whether a file holds few values or long runs of them, as masks do and photos do not."""
    try:
        values, _ = read_stored_mask(path)
    except InputError:
        return False
    found, lengths = codes.runs(values)
    return lengths.mean() >= 8 or len(np.unique(found)) <= min(32, lengths.sum() / 8)


def _mask_values(raster: Raster) -> np.ndarray:
    """uint8 or int32 values (H, W), or uint8 colours (H, W, 3)."""
    bands = raster.bands[..., :-1] if raster.has_alpha else raster.bands
    if bands.shape[2] == 4 and (bands[..., 3] == 255).all():
        bands = bands[..., :3]
    if bands.dtype == np.uint16 and bands.shape[2] == 3:
        # Multiples of 257 are 8-bit values that were stretched.
        is_stretched = not (bands % 257).any()
        if is_stretched or ((bands != bands[..., :1]).any() and bands.max() > 255):
            bands = (bands >> 8).astype(np.uint8)
    if bands.shape[2] == 3 and bands.dtype == np.uint8:
        return bands
    if bands.shape[2] > 1 and not (bands == bands[..., :1]).all():
        if bands.shape[2] == 3 and np.array_equal(bands, bands.clip(0, 255).round()):
            return bands.astype(np.uint8)
        raise InputError(f"has {bands.shape[2]} bands; a mask has one of ids, or three of colours")
    values = bands[..., 0]
    if values.dtype == np.uint8:
        return values
    # Masks often name 0 or 255 as no-data although it is a class, so only other values count.
    is_missing = ~(np.abs(values.astype(np.float64)) < -codes.NO_DATA)
    if raster.no_data is not None and not 0 <= raster.no_data <= 255:
        is_missing |= values == raster.no_data
    ids = np.where(is_missing, 0, values)
    if ids.dtype.kind == "f" and not np.array_equal(ids, np.rint(ids)):
        raise InputError("a mask must hold whole numbers")
    return np.where(is_missing, codes.NO_DATA, ids.astype(np.int32))


def _refuse_hidden_paint(colors: np.ndarray, is_visible: np.ndarray) -> None:
    """An eraser may only make pixels transparent, and leave their colour in the file.

    Transparent black is the background, unless the whole mask is black and only alpha draws it.
    """
    if is_visible.all() or not is_visible.any():
        return
    shown, hidden = (codes.count(colors[where][None]) for where in (is_visible, ~is_visible))
    background = set(codes.spellings(0)) if colors.any() else set()
    if both := (shown.keys() & hidden.keys()) - background:
        raise InputError(
            f"the {codes.describe(min(both))} is transparent in some pixels and not in others; "
            "flatten the mask onto its background colour"
        )
