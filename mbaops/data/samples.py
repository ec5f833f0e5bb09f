"""An image with its labels, and reading the two so that they are aligned."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mbaops.data.annotations import Annotation
from mbaops.data.options import ExifPolicy
from mbaops.data.rasters import Raster, read_picture, turn, upright
from mbaops.errors import InputError


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """`name` identifies the image within its data set. A whole image's label is a class index.

    An item of a torch Dataset has for its `image` the function that reads it with its labels.
    """

    name: str
    image: Path | np.ndarray | Callable[[], tuple[Raster, np.ndarray]]
    label: Annotation | int

    def read(self, exif: ExifPolicy = "auto") -> tuple[Raster, np.ndarray]:
        """The upright image and its labels' stored values, (1, 1) for a class index."""
        if callable(self.image):
            return self.image()
        stored = self.read_image()
        image, orientation = upright(stored), stored.orientation
        height, width = image.bands.shape[:2]
        if isinstance(self.label, int):
            return image, np.full((1, 1), self.label, np.int32)

        mask = self.label.read(height, width)
        mask_orientation = mask.orientation
        if mask_orientation is None:
            fits = [mask.values.shape[:2] == each.bands.shape[:2] for each in (image, stored)]
            if all(fits) and orientation != 1 and exif == "auto":
                raise InputError(
                    f"{self.image}: has an EXIF rotation, and its mask fits it either way; pass "
                    "--exif upright if it was drawn on the photo as viewers show it, "
                    "else --exif stored"
                )
            drawn_as_stored = fits[1] and (exif == "stored" or not fits[0])
            mask_orientation = orientation if drawn_as_stored else 1
        values = turn(mask.values, mask_orientation)
        if values.shape[:2] != (height, width):
            raise InputError(
                f"{self.label.path}: the mask is {values.shape[1]}x{values.shape[0]}, "
                f"but {self.image} is {width}x{height}"
            )
        return image, values

    def read_image(self) -> Raster:
        """The image as it is stored."""
        if isinstance(self.image, Path):
            return read_picture(self.image)
        return self.image()[0] if callable(self.image) else Raster(np.atleast_3d(self.image))

    @property
    def files(self) -> tuple[Path, ...]:
        """The image's file, and then those of its labels."""
        labels = () if isinstance(self.label, int) else self.label.files
        return (self.image, *labels) if isinstance(self.image, Path) else labels

    @property
    def label_source(self) -> str:
        """The file that a message about this sample's labels names."""
        return self.name if isinstance(self.label, int) else str(self.label.path)


Reader = Callable[[Sample, ExifPolicy], tuple[Raster, np.ndarray]]
