"""Pictures of labels, predictions and confusion."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mbaops.atomic import write_file
from mbaops.data.dataset import Dataset
from mbaops.data.pixels import to_picture
from mbaops.data.samples import Sample
from mbaops.data.scheme import LabelScheme
from mbaops.evaluation import lettering
from mbaops.inference.overlay import overlay
from mbaops.inference.predictor import Predictor

_GAP = 6
_LINE = lettering.FONT_SIZE + 8
_SHEET_WIDTH = 1600
_PANEL_SIDES = (200, 480)
_WIDEST_NAME = 260
# A legend lists every class up to the first number, and else only those that the sheet shows.
_MOST_LISTED_CLASSES, _MOST_LEGEND_ENTRIES = 40, 160
_MOST_NAMED_CLASSES = 150
_MOST_NUMBERED_CLASSES = 21


class Sheet:
    """A grid of captioned samples, `across` in a row, above a legend of the classes.

    Each sample has a panel for each of `titles`: its image, and the image under each of its masks.
    """

    def __init__(self, scheme: LabelScheme, titles: Sequence[str], across: int = 1) -> None:
        self.scheme, self.titles, self.across = scheme, titles, across
        self._samples: list[tuple[Sequence[str], list[np.ndarray]]] = []
        self._areas = np.zeros(len(scheme.names), np.int64)
        self._has_unpainted = False

    def add(self, caption: Sequence[str], pixels: np.ndarray, *masks: np.ndarray) -> None:
        """`caption` has lines. `masks` are (H, W) class indices or (classes, H, W) booleans."""
        least, most = _PANEL_SIDES
        most = min(most, _SHEET_WIDTH // (self.across * len(self.titles)))
        longer = max(pixels.shape[:2])
        size = [
            max(1, round(s * min(max(longer, least), most) / longer)) for s in pixels.shape[1::-1]
        ]
        method = cv2.INTER_AREA if longer > most else cv2.INTER_NEAREST
        picture, classes = to_picture(pixels), len(self._areas)
        panels = [picture, *(overlay(picture, mask, self.scheme.palette) for mask in masks)]
        self._samples.append((caption, [cv2.resize(p, size, interpolation=method) for p in panels]))
        for mask in masks:
            if mask.ndim == 3:
                self._areas += mask.sum((1, 2))
            else:
                painted = mask[(mask >= 0) & (mask < classes)]
                self._areas += np.bincount(painted, minlength=classes)
                self._has_unpainted |= painted.size < mask.size

    def save(self, path: Path, follow: bool = False) -> None:
        """`follow` is that of `atomic_write`."""
        height, width = np.max([panels[0].shape[:2] for _, panels in self._samples], 0).tolist()
        lines = max(len(caption) for caption, _ in self._samples)
        column = max(width, _PANEL_SIDES[0] // min(len(self.titles), 2)) + _GAP
        row = height + lines * _LINE + _GAP
        block = column * len(self.titles) + _GAP
        top = _LINE + _GAP
        legend = self._legend(block * self.across + _GAP)
        bottom = top + row * -(-len(self._samples) // self.across)
        sheet = Image.new("RGB", (legend.width, bottom + legend.height), "white")
        sheet.paste(legend, (0, bottom))
        draw = ImageDraw.Draw(sheet)
        for index, (caption, panels) in enumerate(self._samples):
            left, y = _GAP + index % self.across * block, top + index // self.across * row
            for place, (title, panel) in enumerate(zip(self.titles, panels, strict=True)):
                x = left + place * column
                sheet.paste(Image.fromarray(panel), (x, y))
                if index < self.across:
                    middle = x + (column - _GAP - lettering.text_width(title)) / 2
                    lettering.write(draw, middle, _LINE - 2, title)
            for number, line in enumerate(caption, 1):
                line = lettering.shortened(line, block - 2 * _GAP)
                lettering.write(draw, left, y + len(panels[0]) + number * _LINE - 6, line)
        # Through memory, because Pillow does not notice a JPEG that a full disk cuts short.
        buffer = io.BytesIO()
        kind = Image.registered_extensions()[path.suffix.lower()]
        sheet.save(buffer, kind, quality=90, subsampling=0)
        write_file(path, buffer.getbuffer(), durable=False, follow=follow)

    def _legend(self, width: int) -> Image.Image:
        if len(self.titles) == 1:
            return Image.new("RGB", (width, 0))
        names, palette = self.scheme.names, self.scheme.palette
        shown = np.flatnonzero(self.scheme.scored | (self._areas > 0))
        if len(shown) > _MOST_LISTED_CLASSES:
            largest = np.argsort(-self._areas, kind="stable")[:_MOST_LEGEND_ENTRIES]
            listed = np.sort(largest[self._areas[largest] > 0])
        else:
            listed = shown
        entries: list[tuple[Any, str]] = [
            (palette[i], names[i] if names[i] == str(i) else f"{i} {names[i]}") for i in listed
        ]
        if self._has_unpainted:
            entries.append(("white", "not painted: ignored"))
        if len(listed) < len(shown):
            entries.append((None, f"and {len(shown) - len(listed)} other classes"))
        texts = [lettering.shortened(text, _WIDEST_NAME) for _, text in entries]
        column = int(max(map(lettering.text_width, texts), default=0)) + _LINE + 3 * _GAP
        across = max(1, (width - _GAP) // column)
        legend = Image.new("RGB", (width, -(-len(texts) // across) * _LINE + 2 * _GAP), "white")
        draw = ImageDraw.Draw(legend)
        draw.line((0, 0, width, 0), "grey")
        for index, ((color, _), text) in enumerate(zip(entries, texts, strict=True)):
            x, y = _GAP + index % across * column, _GAP + index // across * _LINE
            if color is not None:
                draw.rectangle((x, y + 2, x + _LINE - 6, y + _LINE - 4), color, "grey")
            lettering.write(draw, x + _LINE, y + _LINE - 6, text)
        return legend


def as_mask(labels: np.ndarray) -> np.ndarray:
    """Labels in the form that `Dataset.load` gives, in that of a prediction."""
    return labels if labels.ndim == 2 else labels.transpose(2, 0, 1) == 1


def save_comparisons(
    predictor: Predictor,
    dataset: Dataset,
    samples: Sequence[Sample],
    path: Path,
    captions: Sequence[str] | None = None,
) -> None:
    """Each image beside its labels and its prediction, above its caption or else its name."""
    names, classifies = dataset.scheme.names, dataset.task == "classification"
    sheet = Sheet(dataset.scheme, ("image", "labels", "prediction"))
    if classifies:
        sheet = Sheet(dataset.scheme, ("image",), across=4)
    for sample, caption in zip(samples, captions or [s.name for s in samples], strict=True):
        pixels, labels = dataset.load(sample)
        prediction = predictor.predict_pixels(pixels)
        if classifies:
            truth, guess = names[labels.item()], names[prediction.argmax()]
            sheet.add([sample.name, f"label: {truth}", f"prediction: {guess}"], pixels)
        else:
            sheet.add([caption], pixels, as_mask(labels), prediction)
    sheet.save(path)


def save_confusion(counts: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Each row as shares of that true class."""
    from matplotlib.figure import Figure

    names = [lettering.legible(name[:30]) for name in names]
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
        text["fontfamily"] = lettering.matplotlib_families(names)
        axes.set_xticks(range(len(columns)), columns, rotation=90, **text)
        axes.set_yticks(range(len(names)), names, **text)
    if len(names) <= _MOST_NUMBERED_CLASSES:
        for row, column in np.argwhere(shares >= 0.005):
            share = shares[row, column]
            color = "white" if share > 0.5 else "black"
            axes.text(column, row, f"{share:.0%}", ha="center", va="center", c=color, fontsize=7)
    figure.savefig(path, dpi=110)
