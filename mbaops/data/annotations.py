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

from mbaops.data.codes import NO_DATA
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

    @property
    def files(self) -> tuple[Path, ...]:
        """All the files that it reads."""

    def read(self, height: int, width: int) -> Mask:
        """The labels of an image that has this size when upright."""


class _OneFile:
    __slots__ = ()
    path: Path

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)


@dataclass(frozen=True, slots=True)
class Unusable:
    """Stands for labels that are missing or ambiguous, so that only splits in use report it.

    `files` are those among which the labels could not be chosen.
    """

    path: Path
    reason: str
    files: tuple[Path, ...] = ()

    def read(self, height: int, width: int) -> Mask:
        raise InputError(f"{self.path}: {self.reason}")


@dataclass(frozen=True, slots=True)
class MaskFile(_OneFile):
    """An image of ids or colours.

    `ids` translates a file that has a numbering of its own, and `by_color` reads a palette file
    by its colours.
    """

    path: Path
    ids: Sequence[int] | None = None
    by_color: bool = False

    def read(self, height: int, width: int) -> Mask:
        values, orientation = read_stored_mask(self.path, self.by_color)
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
        return self.files[0]

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(filter(None, self.paths))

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
        marks = values[(values != 0) & (values != np.int32(NO_DATA))]
        plane = (values != 0).astype(np.uint8)
        plane[values == np.int32(NO_DATA)] = UNLABELLED
        if marks.size and marks.min() != marks.max():
            if not np.isin(marks, (1, UNLABELLED)).all():
                raise InputError(
                    f"{path}: a mask of one class holds 0 and one other value, "
                    f"but this has both {marks.min()} and {marks.max()}"
                )
            plane[values == UNLABELLED] = UNLABELLED
        return plane


@dataclass(frozen=True, slots=True)
class YoloPolygons(_OneFile):
    """A file that `read_yolo` reads. Smaller shapes lie on top, and a mere box is unlabelled."""

    path: Path
    ids: Sequence[int]
    background: int

    def read(self, height: int, width: int) -> Mask:
        shapes = read_yolo(self.path, len(self.ids)) if self.path.exists() else []
        canvas = np.full((height, width), self.background, np.int32)
        shapes.sort(key=lambda shape: (len(shape[1]) > 2, -cv2.contourArea(shape[1])))
        for label, corners in shapes:
            points = np.rint(corners * (width, height)).astype(np.int32)
            if len(points) == 2:
                cv2.rectangle(canvas, *points.tolist(), NO_DATA, cv2.FILLED)  # type: ignore[call-overload]
            else:
                cv2.fillPoly(canvas, [points], self.ids[label])
        return Mask(canvas, 1)


@dataclass(frozen=True, slots=True)
class CocoShapes(_OneFile):
    """The objects of the image `name` in a COCO file. Smaller ones lie on top of larger ones.

    Each is its class, with a list of polygons, run lengths, or a box that is left unlabelled.
    """

    path: Path
    name: str
    size: tuple[int, int] | None
    shapes: Sequence[tuple[int, Any]]

    def read(self, height: int, width: int) -> Mask:
        from pycocotools import mask as coco

        size = self.size or (height, width)
        try:
            if size not in ((height, width), (width, height)):
                raise ValueError(f"drawn on {size[1]}x{size[0]} pixels, not {width}x{height}")
            # A box comes first, so that any outline in it stays.
            objects = [
                (NO_DATA if isinstance(shape, tuple) else value, _run_lengths(shape, *size))
                for value, shape in self.shapes
            ]
            objects.sort(key=lambda item: (item[0] != NO_DATA, -int(coco.area(item[1]))))
            canvas = np.zeros(size, np.int32)
            for value, runs in objects:
                inside = coco.decode(runs) != 0
                if np.count_nonzero(inside) != coco.area(runs):
                    raise ValueError("its run lengths do not add up to the image's size")
                canvas[inside] = value
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"{self.path}: the objects of {self.name}: {error}") from error
        return Mask(canvas, None if self.size else 1)


@dataclass(frozen=True, slots=True)
class LabelmeShapes(_OneFile):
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
            except (KeyError, OSError, OverflowError, TypeError, ValueError) as error:
                raise InputError(f"{self.path}: cannot draw shape {number} ({error})") from error
        return Mask(np.asarray(canvas), 1)


def read_yolo(path: Path, classes: int) -> list[tuple[int, np.ndarray]]:
    """Each line's class and corners (corners, 2), in fractions of the image. A box has two."""
    shapes = []
    for row, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            label, *numbers = map(float, line.split())
            if not label.is_integer() or not 0 <= label < classes:
                raise ValueError(f"class {label:g} is not among the {classes} names")
            if len(numbers) < 4 or len(numbers) % 2:
                raise ValueError("a polygon needs at least three x y pairs")
            if not all(-0.5 <= number <= 1.5 for number in numbers):
                raise ValueError("coordinates must be fractions of the image's size")
        except ValueError as error:
            raise InputError(f"{path}, line {row}: {error}") from error
        corners = np.array(numbers, np.float32).reshape(-1, 2)
        if len(corners) == 2:
            corners = np.stack([corners[0] - corners[1] / 2, corners[0] + corners[1] / 2])
        shapes.append((int(label), corners))
    return shapes


def _run_lengths(shape: Any, height: int, width: int) -> dict[str, Any]:
    """A shape in pycocotools' own form. That library trusts its input, so it is checked here."""
    from pycocotools import mask as coco

    if isinstance(shape, dict):
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"run lengths of the size {shape['size']}, not {[height, width]}")
        counts = shape["counts"]
        if isinstance(counts, list) and sum(counts) != height * width:
            raise ValueError("its run lengths do not add up to the image's size")
        return coco.frPyObjects(shape, height, width) if isinstance(counts, list) else shape
    if isinstance(shape, tuple):
        x, y, across, down = shape
        shape = [np.array([x, y, x + across, y, x + across, y + down, x, y + down])]
    if not all(
        len(part) % 2 == 0 and (abs(part) <= 4 * max(height, width)).all() for part in shape
    ):
        raise ValueError("a polygon is not x y pairs within the image")
    # A polygon of two corners has no area, and pycocotools would take it for a box.
    parts = [part.tolist() for part in shape if len(part) >= 6] or [[0.0] * 6]
    return coco.merge(coco.frPyObjects(parts, height, width))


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
    points = [(round(float(x)), round(float(y))) for x, y in shape["points"]]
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
        case "mask", [_, _]:
            left, top = shape["points"][0]  # labelme cuts the patch at whole pixels, rounding down
            with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
                draw.bitmap((int(left), int(top)), Image.fromarray(np.asarray(patch) != 0), value)
        case kind, _:
            raise ValueError(f"a {kind} of {len(points)} points; export the masks from labelme")
