"""Finding and decoding image and mask files."""

import os
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from mbaops.data import codes
from mbaops.errors import InputError
from mbaops.models.config import Color

MAX_PIXELS = 170_000_000
# Pillow cannot read HEIF by itself. Such photos are listed so that they are reported, not missed.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pbm", ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)


def list_images(
    folder: Path,
    recursive: bool = False,
    suffixes: Set[str] = IMAGE_SUFFIXES,
    skipped: Set[Path] = frozenset(),
) -> list[Path]:
    """The images in a folder, sorted, but for hidden ones and those in the `skipped` folders."""
    # Skipping the folders on the way here ends any loop of symbolic links.
    skipped = {*skipped, folder.resolve()}
    found = []
    for entry in sorted(folder.iterdir()):
        if entry.suffix.lower() in suffixes and entry.name[0] != "." and not entry.is_dir():
            found.append(entry)
        elif recursive and is_visible_folder(entry) and entry.resolve() not in skipped:
            found += list_images(entry, recursive, suffixes, skipped)
    return found


def absolute(path: Path) -> Path:
    """Links stay unresolved: a file's labels and results go by the link, not by its target."""
    return Path(os.path.normpath(path.absolute()))


def is_visible_folder(path: Path) -> bool:
    """Whether this is a folder of the user's, and not one that an archiver or editor left."""
    return not path.name.startswith(".") and path.name != "__MACOSX" and path.is_dir()


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Opens a file without decoding it; any failure inside the block names the file."""
    too_large = f"over the limit of {MAX_PIXELS:,} pixels; cut it into tiles"
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{image.width}x{image.height} is {too_large}")
            if _is_stack(image):
                raise InputError("is a stack of several images; save each as a file of its own")
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: {too_large}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, SyntaxError, ValueError, EOFError, cv2.error) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from error


def read_image(source: str | Path | Image.Image) -> np.ndarray:
    """An upright RGB array (H, W, 3) on the scale 0 to 255.

    It is uint8, except that 16-bit and floating-point images give float32 and keep their precision.
    """
    if isinstance(source, Image.Image):
        return turn(_rgb_pixels(source), _orientation(source))
    return turn(*read_stored_image(Path(source)))


def read_stored_image(path: Path) -> tuple[np.ndarray, int]:
    """RGB pixels in the order of the file, and the EXIF orientation that makes them upright."""
    with open_image(path) as image:
        if _is_deep_colour(image):
            levels, orientation = _deep_colour_levels(path, image)
            return levels.astype(np.float32) / 257, orientation
        return _rgb_pixels(image), _orientation(image)


def read_mask(path: str | Path) -> np.ndarray:
    """A mask's stored values: (H, W) for grey and palette files, (H, W, 3) for colour files."""
    return turn(*read_stored_mask(Path(path)))


def read_stored_mask(path: Path) -> tuple[np.ndarray, int]:
    """As `read_mask`, in the order of the file, with its EXIF orientation."""
    with open_image(path) as image:
        if _is_deep_colour(image):
            levels, orientation = _deep_colour_levels(path, image)
            # Multiples of 257 are 8-bit values that were stretched, and Pillow reads those right.
            if (levels == levels[..., :1]).all() and (levels % 257).any():
                return levels[..., 0].astype(np.int32), orientation
        if image.format == "JPEG":
            values = _two_levels(np.asarray(image.convert("RGB")))
        elif image.mode == "1":
            values = np.asarray(image.convert("L"))
        elif image.mode in ("LA", "PA"):
            values = np.asarray(image)[..., 0]
        elif len(image.getbands()) > 1:
            values = np.asarray(image.convert("RGB"))
        else:
            values = np.asarray(image)
        if image.mode in ("LA", "RGBA"):
            _refuse_hidden_paint(values, np.asarray(image.getchannel("A")) > 0)
        if values.dtype.kind == "f" and not np.array_equal(values, np.rint(values)):
            raise InputError("a mask must hold whole numbers")
        if values.dtype != np.uint8:
            values = values.astype(np.int32)
        return values, _orientation(image)


def read_palette(path: Path) -> list[Color]:
    """The colours of a palette file's indices; none for any other file."""
    with open_image(path) as image:
        levels = image.getpalette() if image.mode == "P" else None
    return list(zip(*[iter(levels or [])] * 3, strict=True))


def turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation (1 to 8) to an array whose first axes are rows and columns."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _is_stack(image: Image.Image) -> bool:
    """Smaller pages of a TIFF are only previews, and a phone's JPEG (MPO) has one main view."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    size = image.size
    image.seek(1)
    is_stack = image.size == size
    image.seek(0)
    return is_stack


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


def _two_levels(pixels: np.ndarray) -> np.ndarray:
    """Black and white survive JPEG compression; class ids and colours do not."""
    is_white, is_black = pixels.min(axis=2) >= 192, pixels.max(axis=2) < 64
    if (is_white | is_black).mean() < 0.95 or (pixels.any() and not is_white.any()):
        raise InputError("JPEG compression changes class ids and colours; export masks as PNG")
    return (pixels[..., 1] >= 128).astype(np.uint8) * 255


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def _rgb_pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F" or image.mode.startswith("I"):
        full_scale = 1 if image.mode == "F" else 65535
        grey = np.asarray(image).astype(np.float32)
        if not 0 <= grey.min() <= grey.max() <= full_scale:
            raise InputError(
                f"values run from {grey.min():g} to {grey.max():g}; rescale them to 0-{full_scale}"
            )
        return np.repeat((grey * 255 / full_scale)[..., None], 3, axis=2)
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of 16-bit colour."""
    tiles = getattr(image, "tile", None)
    is_candidate = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_candidate and bool(tiles) and ";16" in str(tiles)


def _deep_colour_levels(path: Path, image: Image.Image) -> tuple[np.ndarray, int]:
    """RGB as uint16, and the orientation still to apply: OpenCV always turns a TIFF itself."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise OSError("its 16-bit data is damaged")
    orientation = 1 if image.format == "TIFF" else _orientation(image)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), orientation
