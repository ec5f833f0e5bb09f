"""Pictures of labels, predictions and confusion."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from mbaops.atomic import write_file
from mbaops.data.dataset import Dataset
from mbaops.data.samples import Sample
from mbaops.errors import printable
from mbaops.inference.overlay import overlay
from mbaops.inference.predictor import Predictor
from mbaops.models.config import Color

_GAP = 4
_PANEL_SIDE = 480
_MOST_NAMED_CLASSES = 150
_MOST_NUMBERED_CLASSES = 21


def painted(image: np.ndarray, labels: np.ndarray | None, palette: Sequence[Color]) -> np.ndarray:
    """An image under labels in the form that `Dataset.load` gives, or by itself."""
    if labels is None:
        return cv2.convertScaleAbs(image)
    return overlay(image, labels if labels.ndim == 2 else labels.transpose(2, 0, 1) == 1, palette)


def comparison(predictor: Predictor, dataset: Dataset, sample: Sample) -> list[np.ndarray]:
    """Small pictures of the image, its labels and the prediction."""
    image, truth = dataset.load(sample)
    panels = [_shrunk(painted(image, None, ()))]
    if dataset.task != "classification":
        palette = dataset.scheme.palette
        panels.append(_shrunk(painted(image, truth, palette)))
        panels.append(_shrunk(overlay(image, predictor.predict_pixels(image), palette)))
    return panels


def save_sheet(
    pictures: Sequence[np.ndarray], columns: int, path: Path, follow: bool = False
) -> None:
    """Writes RGB pictures as one grid. `follow` is that of `atomic_write`."""
    pictures = list(map(_shrunk, pictures))
    height, width = (max(picture.shape[axis] for picture in pictures) + _GAP for axis in (0, 1))
    rows = -(-len(pictures) // columns)
    sheet = Image.new("RGB", (columns * width - _GAP, rows * height - _GAP), "white")
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(picture), (column * width, row * height))
    # Through memory, because Pillow does not notice a JPEG that a full disk cuts short.
    buffer = io.BytesIO()
    sheet.save(buffer, Image.registered_extensions()[path.suffix.lower()], quality=90)
    write_file(path, buffer.getbuffer(), durable=False, follow=follow)


def save_confusion(counts: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Each row as shares of that true class."""
    from matplotlib.figure import Figure

    names = [printable(name) for name in names]
    columns = [*names, "(void)"]
    shares = counts / counts.sum(axis=-1, keepdims=True).clip(min=1)
    if counts.ndim == 3:
        columns = ["true negative", "false positive", "false negative", "true positive"]
        shares = shares.reshape(-1, 4)
    elif not counts[:, -1].any():
        columns, shares = columns[:-1], shares[:, :-1]

    side = float(np.clip(3 + 0.4 * len(names), 5, 24))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.add_subplot(xlabel="prediction", ylabel="truth")
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.7)
    if len(names) <= _MOST_NAMED_CLASSES:
        text: dict[str, Any] = {"parse_math": False, "fontsize": 9 if len(names) < 60 else 6}
        axes.set_xticks(range(len(columns)), [name[:30] for name in columns], rotation=90, **text)
        axes.set_yticks(range(len(names)), [name[:30] for name in names], **text)
    if len(names) <= _MOST_NUMBERED_CLASSES:
        for row, column in np.argwhere(shares >= 0.005):
            share = shares[row, column]
            color = "white" if share > 0.5 else "black"
            axes.text(column, row, f"{share:.0%}", ha="center", va="center", c=color, fontsize=7)
    figure.savefig(path, dpi=110)


def _shrunk(picture: np.ndarray) -> np.ndarray:
    scale = _PANEL_SIDE / max(picture.shape[:2])
    if scale >= 1:
        return picture
    size = [max(1, round(side * scale)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
