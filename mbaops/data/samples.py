"""An image with its labels, and reading the two so that they are aligned."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mbaops.data.annotations import Annotation
from mbaops.data.images import read_stored_image, turn
from mbaops.data.options import ExifPolicy
from mbaops.errors import InputError


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """`name` identifies the image within its data set. A whole image's label is a class index."""

    name: str
    image: Path | np.ndarray
    label: Annotation | int

    def read(self, exif: ExifPolicy = "auto") -> tuple[np.ndarray, np.ndarray]:
        """The image's upright bands and its labels' stored values, (1, 1) for a class index."""
        stored, orientation = self.read_bands()
        image = turn(stored, orientation)
        if isinstance(self.label, int):
            return image, np.full((1, 1), self.label, np.int32)

        mask = self.label.read(*image.shape[:2])
        mask_orientation = mask.orientation
        if mask_orientation is None:
            fits = [mask.values.shape[:2] == pixels.shape[:2] for pixels in (image, stored)]
            if all(fits) and orientation != 1 and exif == "auto":
                raise InputError(
                    f"{self.image}: has an EXIF rotation, and its mask fits it either way; pass "
                    "--exif upright if it was drawn on the photo as viewers show it, "
                    "else --exif stored"
                )
            drawn_as_stored = fits[1] and (exif == "stored" or not fits[0])
            mask_orientation = orientation if drawn_as_stored else 1
        values = turn(mask.values, mask_orientation)
        if values.shape[:2] != image.shape[:2]:
            raise InputError(
                f"{self.label.path}: the mask is {values.shape[1]}x{values.shape[0]}, "
                f"but {self.image} is {image.shape[1]}x{image.shape[0]}"
            )
        return image, values

    def read_bands(self) -> tuple[np.ndarray, int]:
        """As `read_stored_image`."""
        return read_stored_image(self.image) if isinstance(self.image, Path) else (self.image, 1)

    @property
    def files(self) -> tuple[Path, ...]:
        """The image's file, and then those of its labels."""
        labels = () if isinstance(self.label, int) else self.label.files
        return (self.image, *labels) if isinstance(self.image, Path) else labels

    @property
    def label_source(self) -> str:
        """The file that a message about this sample's labels names."""
        return self.name if isinstance(self.label, int) else str(self.label.path)


Reader = Callable[[Sample, ExifPolicy], tuple[np.ndarray, np.ndarray]]
