"""The forms in which an image's labels are stored, each readable as an array of values."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mbaops.data.images import read_mask, read_stored_mask
from mbaops.data.tables import read_text
from mbaops.errors import InputError

UNLABELLED = 255


@dataclass(frozen=True)
class Mask:
    """Stored values, and the EXIF orientation that makes them upright, where that is known."""

    values: np.ndarray
    orientation: int | None


class Annotation(Protocol):
    @property
    def path(self) -> Path:
        """The file to name in a message."""

    def read(self, height: int, width: int) -> Mask:
        """The labels of an image that has this size when upright."""


@dataclass(frozen=True, slots=True)
class Unusable:
    """Stands for labels that are missing or ambiguous, so that only splits in use report it."""

    path: Path
    reason: str

    def read(self, height: int, width: int) -> Mask:
        raise InputError(f"{self.path}: {self.reason}")


@dataclass(frozen=True, slots=True)
class MaskFile:
    """An image of ids or colours. `ids` translates a file that has a numbering of its own."""

    path: Path
    ids: Sequence[int] | None = None

    def read(self, height: int, width: int) -> Mask:
        values, orientation = read_stored_mask(self.path)
        if self.ids is not None:
            if values.ndim != 2 or values.max() >= len(self.ids):
                raise InputError(f"{self.path}: holds values that its list of labels lacks")
            values = np.asarray(self.ids, np.int32)[values]
        return Mask(values, None if orientation == 1 else orientation)


@dataclass(frozen=True, slots=True)
class ClassMasks:
    """One binary mask for each class, or None where it is absent. Reads as (H, W, classes)."""

    paths: tuple[Path | None, ...]

    @property
    def path(self) -> Path:
        return next(filter(None, self.paths))

    def read(self, height: int, width: int) -> Mask:
        planes = {path: self._plane(path) for path in self.paths if path}
        empty = np.zeros_like(planes[self.path])
        for path, plane in planes.items():
            if plane.shape != empty.shape:
                raise InputError(f"{path}: its size differs from that of {self.path}")
        return Mask(np.dstack([planes[path] if path else empty for path in self.paths]), None)

    @staticmethod
    def _plane(path: Path) -> np.ndarray:
        values = read_mask(path)
        values = values.max(axis=2) if values.ndim == 3 else values
        marks = values[values != 0]
        plane = (values != 0).astype(np.uint8)
        if marks.size and marks.min() != marks.max():
            if not np.isin(marks, (1, UNLABELLED)).all():
                raise InputError(
                    f"{path}: a mask of one class holds 0 and one other value, "
                    f"but this has both {marks.min()} and {marks.max()}"
                )
            plane[values == UNLABELLED] = UNLABELLED
        return plane


@dataclass(frozen=True, slots=True)
class YoloPolygons:
    """Lines of `class x y x y ...` in fractions of the image; smaller shapes lie on top."""

    path: Path
    ids: Sequence[int]
    background: int

    def read(self, height: int, width: int) -> Mask:
        lines = read_text(self.path).splitlines() if self.path.exists() else []
        shapes = [self._parse(line, row) for row, line in enumerate(lines, 1) if line.strip()]
        canvas = Image.new("I", (width, height), self.background)
        draw = ImageDraw.Draw(canvas)
        for value, corners in sorted(shapes, key=lambda shape: -cv2.contourArea(shape[1])):
            draw.polygon((corners * (width, height)).ravel().tolist(), fill=value)
        return Mask(np.asarray(canvas), 1)

    def _parse(self, line: str, row: int) -> tuple[int, np.ndarray]:
        try:
            label, *numbers = map(float, line.split())
        except ValueError as error:
            raise InputError(f"{self.path}, line {row}: {error}") from error
        if label not in range(len(self.ids)):
            reason = f"class {label:g} is not among the {len(self.ids)} names"
        elif len(numbers) < 6 or len(numbers) % 2:
            reason = "a polygon needs at least three x y pairs; boxes cannot train a segmenter"
        elif not all(-0.5 <= number <= 1.5 for number in numbers):
            reason = "coordinates must be fractions of the image's size"
        else:
            return self.ids[int(label)], np.array(numbers, np.float32).reshape(-1, 2)
        raise InputError(f"{self.path}, line {row}: {reason}")


@dataclass(frozen=True, slots=True)
class LabelmeShapes:
    """A labelme JSON file; later shapes lie on top, and the background is 0."""

    path: Path
    ids: Mapping[str, int]

    def read(self, height: int, width: int) -> Mask:
        content = read_labelme(self.path)
        drawn_on = content.get("imageWidth") or width, content.get("imageHeight") or height
        if drawn_on != (width, height):
            raise InputError(
                f"{self.path}: drawn on {drawn_on[0]}x{drawn_on[1]} pixels, "
                f"but the image is {width}x{height}"
            )
        canvas = Image.new("I", (width, height))
        for number, shape in enumerate(content["shapes"], 1):
            if shape["label"] not in self.ids:
                raise InputError(f"{self.path}: the class file lacks the label {shape['label']!r}")
            try:
                _draw_shape(ImageDraw.Draw(canvas), shape, self.ids[shape["label"]])
            except (KeyError, OSError, TypeError, ValueError) as error:
                raise InputError(f"{self.path}: cannot draw shape {number} ({error})") from error
        return Mask(np.asarray(canvas), 1)


def read_labelme(path: Path) -> dict[str, Any]:
    """The content of a labelme file, whose `shapes` each have a `label`."""
    try:
        content = json.loads(read_text(path))
        if all(isinstance(shape["label"], str) for shape in content["shapes"]):
            return content
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a labelme file ({error!r})") from error
    raise InputError(f"{path}: a shape has no label")


def _draw_shape(draw: ImageDraw.ImageDraw, shape: Mapping[str, Any], value: int) -> None:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    match shape.get("shape_type") or "polygon", points:
        case "polygon" | "oriented_rectangle", _:
            draw.polygon(points, fill=value)
        case "rectangle", _:
            draw.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], fill=value)
        case "circle", [centre, edge]:
            draw.circle(centre, float(np.hypot(*np.subtract(centre, edge))), fill=value)
        case "line" | "linestrip", _:
            draw.line(points, fill=value, width=10)
        case "point", [centre]:
            draw.circle(centre, 5, fill=value)
        case "mask", [(left, top), _]:
            with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
                draw.bitmap((int(left), int(top)), Image.fromarray(np.asarray(patch) != 0), value)
        case kind, _:
            raise ValueError(f"a {kind} of {len(points)} points; export the masks from labelme")
