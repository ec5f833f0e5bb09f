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
from mbaops.data.tables import text_cell
from mbaops.errors import InputError, readable
from mbaops.inference.plan import Source, shortened
from mbaops.models.config import ModelConfig

_VOID_COLOR = (224, 224, 192)
_JPEG_QUALITY = 90
_JPEG_LARGEST_SIDE = 65_500
_FRAME_FILES = "[0-9]" * 6 + "*.png"

#: A classifier's result: the file, the frame, the class id and its probability.
Row = tuple[Path, int | None, int, float]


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
        classes = zip(map(readable, self.config.class_names), self.config.palette, strict=True)
        rows = [{"id": i, "name": name, "color": color} for i, (name, color) in enumerate(classes)]
        lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        legend = f"[\n{lines}\n]\n".encode()
        require_absent(self._targets(sources), overwrite)
        if not (self._legend.is_file() and self._legend.read_bytes() == legend):
            require_absent([self._legend], overwrite)
            write_file(self._legend, legend, durable=False)

    def write_mask(self, source: Source, mask: np.ndarray) -> None:
        self._write_planes([folder / f"{source.name}.png" for folder in self._mask_folders], mask)

    @contextmanager
    def frames(self, source: Source) -> Iterator[Callable[[int, np.ndarray], None]]:
        """Yields a function that writes a frame's mask. The masks appear if the block succeeds."""
        with ExitStack() as stack:
            drafts = [stack.enter_context(_frames(f / source.name)) for f in self._mask_folders]
            yield lambda n, mask: self._write_planes([d / f"{n:06d}.png" for d in drafts], mask)

    def has_results(self, source: Source) -> bool:
        return any(path.exists() for path in self._targets([source]))

    def _write_planes(self, paths: list[Path], mask: np.ndarray) -> None:
        """Class ids as a palette PNG (16-bit grey past 255), or a 0/255 PNG for each label."""
        planes = mask if mask.ndim == 3 else [mask]
        for path, plane in zip(paths, planes, strict=True):
            if plane.dtype == bool:
                picture = Image.fromarray(plane.view(np.uint8) * np.uint8(255))
            else:
                picture = Image.fromarray(plane)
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
        table.writerow(["file", "frame", "class_id", "class", "probability"])
        for path, frame, index, probability in rows:
            name = text_cell(self.config.class_names[index])
            table.writerow([text_cell(str(path)), frame, index, name, f"{probability:.6f}"])
        write_file(self._table, readable(text.getvalue()), durable=False)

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


@contextmanager
def _frames(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files replace the frames in `folder` if the block succeeds."""
    draft = draft_beside(folder / "frames")
    try:
        draft.mkdir()
        yield draft
        for path in folder.glob(_FRAME_FILES):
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
