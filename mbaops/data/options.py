"""Settings for reading and augmenting data. Importing this loads no heavy library."""

import os
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mbaops.errors import InputError

MAX_CLASSES = 4096
ExifPolicy = Literal["auto", "upright", "stored"]
# The options that name files. They may hold wildcards, so they need not exist as they are written.
PATH_OPTIONS = ("images", "masks", "train_list", "val_list", "class_file")


def option(default: Any, description: str) -> Any:
    """A dataclass field that is also a command-line flag and a key of a config file."""
    return field(default=default, metadata={"help": description})


def check_range(name: str, value: float | None, least: float, most: float = float("inf")) -> None:
    """Refuses a setting outside its bounds. None stands for a default, and passes."""
    if value is not None and not least <= value <= most:
        bounds = f"at least {least:g}" if most == float("inf") else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be {bounds}, got {value}")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What a data set's own files may leave open."""

    images: str | None = option(None, "folder of the images, in any layout; * matches any name")
    masks: str | None = option(None, "folder of their masks or annotations, or a COCO file")
    train_list: str | None = option(None, "file that lists the training images, and maybe masks")
    val_list: str | None = option(None, "file that lists the validation images, and maybe masks")
    lists: bool = option(True, "follow the lists of images that the data comes with")
    class_folders: bool = option(False, "take each folder of images for a class")
    classes: int | None = option(None, "number of classes (default: from the data)")
    binary: bool = option(False, "read every mask value but 0 as one class")
    ignore: int | None = option(None, "mask value to leave out (default: the set's own, or 255)")
    class_file: str | None = option(None, "file of class names, with ids or colours if needed")
    exif: Literal["auto", "upright", "stored"] = option(
        "auto", "whether masks match rotated photos upright or as stored"
    )
    in_channels: int | None = option(None, "bands that the model takes (default: all of them)")
    size: tuple[int, int] | None = option(None, "height and width at which the model sees images")
    white_level: float | None = option(
        None, "value of white in images of more than 8 bits (default: from their range)"
    )
    val_fraction: float = option(0.15, "share held out for validation where the data has no split")
    split_seed: int = option(0, "seed of that split")

    def __post_init__(self) -> None:
        check_range("classes", self.classes, 1, MAX_CLASSES)
        check_range("in_channels", self.in_channels, 1, 4096)
        for side in self.size or ():
            check_range("size", side, 1, 16_384)
        check_range("white_level", self.white_level, 1e-30, 1e30)
        check_range("val_fraction", self.val_fraction, 0.001, 0.9)

    def with_folders(
        self, images: str | os.PathLike[str] | None, masks: str | os.PathLike[str] | None
    ) -> "DataOptions":
        """These options with `images` and `masks`, where they are given."""
        return replace(
            self,
            images=os.fspath(images) if images else self.images,
            masks=os.fspath(masks) if masks else self.masks,
        )


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Random changes to a training sample."""

    crop: int | None = option(None, "side of the training crops (default: the images', up to 512)")
    scale: tuple[float, float] = option((0.75, 1.5), "least and greatest random zoom")
    flip: bool = option(True, "mirror half of the samples")
    vertical_flip: bool = option(False, "turn half of the samples upside down, as in a mirror")
    quarter_turns: bool = option(False, "rotate the samples by a random multiple of 90 degrees")
    rare_crops: float = option(0.0, "share of the crops that are centred near a rare class")
    color: float = option(0.2, "greatest relative change of brightness, contrast and saturation")
    shift: int = option(0, "pixels by which a crop may reach past the image's edge")

    def __post_init__(self) -> None:
        check_range("crop", self.crop, 1, 16_384)
        check_range("the least scale", self.scale[0], 0.01, self.scale[1])
        check_range("the greatest scale", self.scale[1], 0.01, 100)
        check_range("color", self.color, 0, 1)
        check_range("shift", self.shift, 0, 16_384)
        check_range("rare_crops", self.rare_crops, 0, 1)

    def without_mirrors(self) -> "Augmentation":
        """These settings for classes that are named for a side, which a mirror would change."""
        return replace(self, flip=False, vertical_flip=False)
