"""The folder that `predict` writes: masks, overlays, class probabilities and a legend."""

import csv
import io
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mbaops.atomic import atomic_write, draft_beside, require_absent, write_file
from mbaops.data.geotiff import write_geotiff
from mbaops.data.tables import text_cell
from mbaops.errors import InputError, readable
from mbaops.inference.decision import no_data_id
from mbaops.inference.plan import Source, shortened
from mbaops.inference.predictor import Prediction
from mbaops.models.config import ModelConfig

_VOID_COLOR = (224, 224, 192)
_JPEG_QUALITY = 90
_JPEG_LARGEST_SIDE = 65_500
_FRAME_FILES = "[0-9]" * 6 + "*"

#: A classifier's result: the file, the frame, and each class's probability.
Row = tuple[Path, int | None, np.ndarray]


class ResultFolder:
    """Names and encodes the results of one model. Its methods may run on several threads."""

    def __init__(
        self, root: Path, config: ModelConfig, overlays: bool, probabilities: bool
    ) -> None:
        self.root, self.config, self.probabilities = root, config, probabilities
        self.overlays = overlays and config.task != "classification"
        self._legend = root / "classes.json"
        self._table = root / "predictions.csv"
        self._mask_folders = [root / "masks"]
        if config.task == "multilabel":
            self._mask_folders = [root / "masks" / name for name in _as_folders(config.class_names)]
        # Each of these folders gets one file, of this suffix, for an image or a frame.
        self._folders = [(folder, ".png") for folder in self._mask_folders]
        self._folders += [(root / "probabilities", ".npy")] * probabilities
        # The palette is padded, since Pillow would store too few bits a pixel for the void id.
        colors = [*config.palette, *[_VOID_COLOR] * 256][:256]
        self._png_palette = bytes(level for color in colors for level in color)

    def claim(self, sources: Sequence[Source], overwrite: bool) -> None:
        """Creates the folder, unless results would replace earlier ones or other classes'."""
        if self.root.is_file():
            raise InputError(f"{self.root} is a file; --out names a folder")
        classes = zip(map(readable, self.config.class_names), self.config.palette, strict=True)
        rows = [{"id": i, "name": name, "color": color} for i, (name, color) in enumerate(classes)]
        lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        legend = f"[\n{lines}\n]\n".encode()
        require_absent(self._targets(sources), overwrite)
        if not (self._legend.is_file() and self._legend.read_bytes() == legend):
            require_absent([self._legend], overwrite)
            write_file(self._legend, legend, durable=False)

    def write(self, source: Source, prediction: Prediction) -> None:
        """Writes an image's mask, and its probabilities if they are wanted."""
        if source.georeference is None:
            self._write_plain(self._paths(source), prediction)
            return
        for path, values in zip(self._paths(source), self._arrays(prediction), strict=True):
            no_data = no_data_id(self.config) if values.dtype.kind == "u" else None
            palette = self.config.palette
            write_geotiff(path, values, source.georeference, palette=palette, no_data=no_data)

    @contextmanager
    def frames(self, source: Source) -> Iterator[Callable[[int, Prediction], None]]:
        """Yields a function that writes a frame's results. They appear if the block succeeds."""
        with ExitStack() as stack:
            drafts = [
                (stack.enter_context(_frames(folder / source.name, suffix)), suffix)
                for folder, suffix in self._folders
            ]
            yield lambda number, prediction: self._write_plain(
                [draft / f"{number:06d}{suffix}" for draft, suffix in drafts], prediction
            )

    def has_results(self, source: Source) -> bool:
        return any(path.exists() for path in self._targets([source]))

    def _arrays(self, prediction: Prediction) -> list[np.ndarray]:
        """What goes into each of `_folders`."""
        mask, probabilities = prediction
        planes = list(mask) if mask.ndim == 3 else [mask]
        return planes if probabilities is None else [*planes, probabilities]

    def _write_plain(self, paths: list[Path], prediction: Prediction) -> None:
        for path, values in zip(paths, self._arrays(prediction), strict=True):
            (self._write_png if values.ndim == 2 else _write_array)(path, values)

    def _write_png(self, path: Path, plane: np.ndarray) -> None:
        """Class ids with the palette (16-bit grey past 255), or a label as 0 and 255."""
        picture = Image.fromarray(
            plane.view(np.uint8) * np.uint8(255) if plane.dtype == bool else plane
        )
        if plane.dtype == np.uint8:
            picture.putpalette(self._png_palette)
        with atomic_write(path, durable=False) as draft:
            picture.save(draft, format="PNG", compress_level=1)

    def write_overlay(self, source: Source, picture: np.ndarray) -> None:
        """Encodes `picture` (RGB), which it uses as scratch space."""
        shrink = _JPEG_LARGEST_SIDE / max(picture.shape)
        if shrink < 1:
            size = [max(1, int(side * shrink)) for side in picture.shape[1::-1]]
            picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
        cv2.cvtColor(picture, cv2.COLOR_RGB2BGR, dst=picture)
        _, encoded = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
        write_file(self.overlay_path(source), encoded.data, durable=False)

    def write_table(self, rows: Sequence[Row]) -> None:
        text = io.StringIO()
        table = csv.writer(text)
        names = list(map(text_cell, self.config.class_names))
        extra = [f"p({name})" for name in self.config.class_names] if self.probabilities else []
        table.writerow(["file", "frame", "class_id", "class", "probability", *extra])
        for path, frame, probabilities in rows:
            best = int(probabilities.argmax())
            shown = (
                f"{value:.6f}" for value in (probabilities[best], *probabilities[: len(extra)])
            )
            table.writerow([text_cell(str(path)), frame, best, names[best], *shown])
        write_file(self._table, readable(text.getvalue()), durable=False)

    def overlay_path(self, source: Source) -> Path:
        return self.root / "overlays" / (source.name + (".mp4" if source.is_video else ".jpg"))

    def _paths(self, source: Source) -> list[Path]:
        """The source's file, or a video's folder, in each of `_folders`."""
        own = "" if source.is_video else ".tif" if source.georeference else None
        return [
            folder / (source.name + (suffix if own is None else own))
            for folder, suffix in self._folders
        ]

    def _targets(self, sources: Sequence[Source]) -> Iterator[Path]:
        if self.config.task == "classification":
            yield self._table
            return
        for source in sources:
            yield from self._paths(source)
            if self.overlays:
                yield self.overlay_path(source)


def _write_array(path: Path, array: np.ndarray) -> None:
    """As `np.save`, which may not notice a full disk."""
    with atomic_write(path, durable=False) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


@contextmanager
def _frames(folder: Path, suffix: str) -> Iterator[Path]:
    """Yields a hidden folder, whose files replace the frames in `folder` if the block succeeds."""
    draft = draft_beside(folder / "frames")
    try:
        draft.mkdir()
        yield draft
        for path in folder.glob(_FRAME_FILES + suffix):
            path.unlink()
        for path in list(draft.iterdir()):
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            folder.rmdir()  # It goes only if it is empty.


def _as_folders(class_names: Sequence[str]) -> list[str]:
    """Class names as distinct folder names that cannot lead out of their parent."""
    names = [re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|^$', "_", name) for name in class_names]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{index}_{name}" for index, name in enumerate(names)]
    return list(map(shortened, names))
