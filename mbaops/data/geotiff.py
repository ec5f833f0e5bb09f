"""Writing results that lie on the map where their image does."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mbaops.atomic import write_file
from mbaops.data.rasters import GDAL_NODATA, is_tiff, naming, open_tiff
from mbaops.extras import require
from mbaops.models.config import Color

#: TIFF tags, each as its code, type, count and value.
Georeference = tuple[tuple[int, int, int, Any], ...]

# The pixel scale, tie points (also ground control points), transformation, the three tables of
# the coordinate system, and rational polynomial coefficients.
_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_ORIENTATION, _ASCII = 274, 2


def read_georeference(path: Path) -> Georeference | None:
    """The tags that place a GeoTIFF on the map, or None for any other image."""
    with naming(path), path.open("rb") as file:
        if not is_tiff(file):
            return None
        with open_tiff(file) as tiff:
            tags = tiff.pages.first.tags
            found = []
            for tag in (tags[code] for code in _TAGS if code in tags):
                value = tag.value
                if tag.dtype == _ASCII:  # other tags count its bytes, so it must not be trimmed
                    file.seek(tag.valueoffset)
                    value = file.read(tag.count)
                else:
                    value = tuple(np.ravel(value).tolist())
                found.append((tag.code, int(tag.dtype), len(value), value))
            if found and (orientation := tags.valueof(_ORIENTATION)) in range(2, 9):
                found.append((_ORIENTATION, 3, 1, int(orientation)))
    return tuple(found) or None


def write_geotiff(
    path: Path,
    values: np.ndarray,
    georeference: Georeference | None,
    *,
    palette: Sequence[Color] | None = None,
    no_data: float | None = None,
) -> None:
    """Writes upright `values`, (H, W) or (bands, H, W). Booleans become 0 and 255."""
    require("train", "tifffile", "imagecodecs")
    import tifffile

    tags = list(georeference or ())
    # A georeference describes the stored rows and columns, so a turned image is turned back.
    orientation = next((tag[3] for tag in tags if tag[0] == _ORIENTATION), 1)
    values = values[..., :: -1 if orientation in (2, 3, 6, 7) else 1]
    values = values[..., :: -1 if orientation in (3, 4, 7, 8) else 1, :]
    values = values.swapaxes(-1, -2) if orientation >= 5 else values

    options: dict[str, Any] = {"photometric": "minisblack"}
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim == 3:
        options["planarconfig"] = "separate"
    elif palette and values.dtype in (np.uint8, np.uint16):
        colors = np.zeros((3, 256**values.itemsize), np.uint16)
        colors[:, : len(palette)] = 257 * np.array(palette[: colors.shape[1]]).T
        options = {"photometric": "palette", "colormap": colors}
    if values.dtype == bool:
        values = values * np.uint8(255)
    elif values.dtype == np.float16:  # few programs read it
        values = values.astype(np.float32)
    if no_data is not None:
        tags.append((GDAL_NODATA, _ASCII, 0, f"{no_data:g}"))
    # Through memory, so that a full disk is noticed.
    buffer = io.BytesIO()
    options |= {"compression": "zlib", "tile": (256, 256), "bigtiff": values.nbytes > 2**31}
    tifffile.imwrite(
        buffer, values, extratags=[(*tag, True) for tag in tags], metadata=None, **options
    )
    write_file(path, buffer.getbuffer(), durable=False)
