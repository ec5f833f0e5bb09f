"""The folder that `predict` writes: masks, overlays, class probabilities and a legend."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mbaops.atomic import atomic_write, require_absent
from mbaops.data.tables import text_cell
from mbaops.errors import InputError
from mbaops.inference.plan import Source
from mbaops.models.config import ModelConfig

_VOID_COLOR = (224, 224, 192)
_JPEG_QUALITY = 90
_JPEG_LARGEST_SIDE = 65_500
_FRAME_FILES = "[0-9]" * 6 + "*.png"


class ResultFolder:
    """Names and encodes the results of one model. Its methods may run on several threads."""

    def __init__(self, root: Path, config: ModelConfig, overlays: bool) -> None:
        self.root, self.config = root, config
        self.overlays = overlays and config.task != "classification"
        self._legend = root / "classes.json"
        self._table = root / "predictions.csv"
        self._mask_folders = [root / "masks"]
        if config.task == "multilabel":
            self._mask_folders = [root / "masks" / name for name in _as_folders(config.class_names)]
        # The palette is padded, since Pillow would store too few bits a pixel for the void id.
        colors = [*config.palette, *[_VOID_COLOR] * 256][:256]
        self._png_palette = bytes(level for color in colors for level in color)

    def claim(self, sources: Sequence[Source], overwrite: bool) -> None:
        """Creates the folder, unless results would replace earlier ones or other classes'."""
        if self.root.is_file():
            raise InputError(f"{self.root} is a file; --out names a folder")
        classes = zip(self.config.class_names, self.config.palette, strict=True)
        rows = [{"id": i, "name": name, "color": color} for i, (name, color) in enumerate(classes)]
        lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        legend = f"[\n{lines}\n]\n".encode()
        require_absent(self._targets(sources), overwrite)
        if self._legend.is_file() and self._legend.read_bytes() != legend:
            require_absent([self._legend], overwrite)
        self.root.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._legend, durable=False) as draft:
            draft.write_bytes(legend)

    def write_mask(self, name: str, mask: np.ndarray) -> None:
        """Class ids as a palette PNG (16-bit grey past 255), or a 0/255 PNG for each label."""
        planes = mask if mask.ndim == 3 else [mask]
        for folder, plane in zip(self._mask_folders, planes, strict=True):
            if plane.dtype == bool:
                picture = Image.fromarray(plane.view(np.uint8) * np.uint8(255))
            else:
                picture = Image.fromarray(plane)
            if plane.dtype == np.uint8:
                picture.putpalette(self._png_palette)
            with _new_file(folder / f"{name}.png") as draft:
                picture.save(draft, format="PNG", compress_level=1)

    def write_overlay(self, source: Source, picture: np.ndarray) -> None:
        """Encodes `picture` (RGB), which it uses as scratch space."""
        shrink = _JPEG_LARGEST_SIDE / max(picture.shape)
        if shrink < 1:
            size = [max(1, int(side * shrink)) for side in picture.shape[1::-1]]
            picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
        cv2.cvtColor(picture, cv2.COLOR_RGB2BGR, dst=picture)
        _, encoded = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
        with _new_file(self.overlay_path(source)) as draft:
            draft.write_bytes(encoded.data)

    def write_table(self, rows: Sequence[tuple[Path, int | None, int, float]]) -> None:
        """A classifier's results, given as (file, frame, class id, probability)."""
        with (
            _new_file(self._table) as draft,
            draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(["file", "frame", "class_id", "class", "probability"])
            for path, frame, index, probability in rows:
                name = text_cell(self.config.class_names[index])
                table.writerow([text_cell(str(path)), frame, index, name, f"{probability:.6f}"])

    def remove_frames(self, source: Source) -> None:
        """Removes the masks of an earlier video of this name, which may have been longer."""
        for folder in self._mask_folders:
            for path in (folder / source.name).glob(_FRAME_FILES):
                path.unlink()

    def overlay_path(self, source: Source) -> Path:
        return self.root / "overlays" / (source.name + (".mp4" if source.is_video else ".jpg"))

    def _targets(self, sources: Sequence[Source]) -> Iterator[Path]:
        if self.config.task == "classification":
            yield self._table
            return
        for source in sources:
            for folder in self._mask_folders:
                yield folder / (source.name if source.is_video else f"{source.name}.png")
            if self.overlays:
                yield self.overlay_path(source)


def _new_file(path: Path) -> AbstractContextManager[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return atomic_write(path, durable=False)


def _as_folders(class_names: Sequence[str]) -> list[str]:
    """Class names as distinct folder names that cannot lead out of their parent."""
    names = [re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|^$', "_", name) for name in class_names]
    if len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{index}_{name}" for index, name in enumerate(names)]
