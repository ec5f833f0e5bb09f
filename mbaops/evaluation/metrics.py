"""Exact counts over a whole data set, and the scores that follow from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mbaops.data import codes

_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Scores:
    """Fractions. A class's entry is NaN where it is undefined, and the means leave it out.

    `miou` is the mean IoU, `mpa` the mean recall, and `fwiou` IoU weighted by each class's share
    of the labels. `dice` is the mean Dice score, which is also called F1. `support`
    is the number of labelled pixels of each class.
    """

    miou: float
    mpa: float
    fwiou: float
    pixel_accuracy: float
    per_class_iou: np.ndarray
    per_class_recall: np.ndarray
    per_class_precision: np.ndarray
    support: np.ndarray
    dice: float
    per_class_dice: np.ndarray

    def to_json(self) -> dict[str, Any]:
        """Undefined values become None."""

        def plain(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return [plain(item) for item in value.tolist()]
            return None if np.isnan(value) else value

        return {name: plain(value) for name, value in vars(self).items()}


class ConfusionMatrix:
    """`counts[truth, prediction]`, with a last column for predictions that are no class."""

    def __init__(self, num_classes: int) -> None:
        self.counts = np.zeros((num_classes, num_classes + 1), np.int64)

    def add(self, truth: np.ndarray, prediction: np.ndarray) -> float:
        """Counts two (H, W) maps, but for negative truths, and returns the share that is wrong."""
        classes, columns = self.counts.shape
        right = total = 0
        for start in range(0, len(truth), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            predicted = prediction[rows].astype(np.int32).clip(max=classes)
            cells, lengths = codes.runs(truth[rows].astype(np.int32) * columns + predicted)
            cells, lengths = cells[cells >= 0], lengths[cells >= 0]
            np.add.at(self.counts.reshape(-1), cells, lengths)
            right += int(lengths[cells // columns == cells % columns].sum())
            total += int(lengths.sum())
        return 1 - right / total if total else 0.0

    def scores(self, scored: np.ndarray | None = None) -> Scores:
        """`scored` is False for classes that the data ignores; predicting one is only a miss."""
        hits, support = self.counts.diagonal(), self.counts.sum(axis=1)
        predicted = self.counts.sum(axis=0)[:-1] * (1 if scored is None else scored)
        return _scores(hits, support, predicted, _ratio(hits.sum(), support.sum()))


class MultilabelCounts:
    """`counts[class, truth, prediction]`: a confusion matrix of absent and present per class."""

    def __init__(self, num_classes: int) -> None:
        self.counts = np.zeros((num_classes, 2, 2), np.int64)

    def add(self, truth: np.ndarray, prediction: np.ndarray) -> float:
        """As `ConfusionMatrix.add`, for truth (H, W, classes) and booleans (classes, H, W)."""
        added = np.zeros_like(self.counts)
        for index, predicted in enumerate(prediction):
            for present in (0, 1):
                pixels = truth[..., index] == present
                marked = np.count_nonzero(pixels & predicted)
                added[index, present] = np.count_nonzero(pixels) - marked, marked
        self.counts += added
        return float((added[:, 0, 1] + added[:, 1, 0]).sum() / max(added.sum(), 1))

    def scores(self, scored: np.ndarray | None = None) -> Scores:
        """`pixel_accuracy` is the share of right answers over all pixels and classes."""
        counts = self.counts if scored is None else self.counts * scored[:, None, None]
        accuracy = _ratio(counts[:, 0, 0].sum() + counts[:, 1, 1].sum(), counts.sum())
        return _scores(counts[:, 1, 1], counts[:, 1].sum(1), counts[:, :, 1].sum(1), accuracy)


def _scores(
    hits: np.ndarray, support: np.ndarray, predicted: np.ndarray, accuracy: np.ndarray
) -> Scores:
    iou, recall = _ratio(hits, support + predicted - hits), _ratio(hits, support)
    dice = _ratio(2 * hits, support + predicted)
    return Scores(
        miou=_mean_of_defined(iou),
        mpa=_mean_of_defined(recall),
        fwiou=float(_ratio(np.nansum(iou * support), support.sum())),
        pixel_accuracy=float(accuracy),
        per_class_iou=iou,
        per_class_recall=recall,
        per_class_precision=_ratio(hits, predicted),
        support=support,
        dice=_mean_of_defined(dice),
        per_class_dice=dice,
    )


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.divide(part, whole)


def _mean_of_defined(values: np.ndarray) -> float:
    return float(_ratio(np.nansum(values), np.isfinite(values).sum()))
