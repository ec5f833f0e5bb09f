"""Running a predictor over a split. Processes share the images, and each is counted once."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mbaops.data.dataset import Dataset
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.lookahead import read_ahead
from mbaops.data.samples import Sample
from mbaops.evaluation.metrics import ConfusionMatrix, MultilabelCounts, Scores
from mbaops.inference.predictor import Predictor
from mbaops.inference.preprocessing import preprocess
from mbaops.progress import track

WORST_IMAGES = 8
_CLASSIFIED_AT_ONCE = 32

_Predictions = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Result:
    """`worst` pairs the images that have the largest share of wrong pixels with that share.

    `loss` is the mean of the images' losses, weighted by their labelled pixels, if one was given.
    """

    scores: Scores
    counts: np.ndarray
    images: int
    worst: list[tuple[Sample, float]]
    loss: float = math.nan


class Scorer:
    """Iterating counts this process's images, and yields each with its labels and prediction."""

    def __init__(
        self,
        predictor: Predictor,
        dataset: Dataset,
        split: str,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.predictor, self._dataset, self._loss = predictor, dataset, loss
        self._samples = dataset.splits[split]
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
        self._own = range(rank, len(self._samples), world_size)
        kind = MultilabelCounts if dataset.task == "multilabel" else ConfusionMatrix
        self._tally = kind(len(dataset.scheme.names))
        self._errors: list[tuple[float, int]] = []
        self._losses: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> _Predictions:
        # On the CPU the model keeps every core busy, and a decoding thread would only stall it.
        read = map if self.predictor.device.type == "cpu" else read_ahead
        loaded = read(self._dataset.load, [self._samples[index] for index in self._own])
        predict = self._classified if self._dataset.task == "classification" else self._segmented
        for index, (image, truth, prediction) in zip(self._own, predict(loaded), strict=True):
            self._errors.append((self._tally.add(truth, prediction), -index))
            yield image, truth, prediction

    def result(self) -> Result:
        """Every process of a running process group must call this once, and gets the same."""
        shares: list[Any] = [(self._tally.counts, self._errors, self._losses)]
        if is_distributed():
            own, shares = shares[0], [None] * dist.get_world_size()
            dist.all_gather_object(shares, own)
        counts, errors, losses = zip(*shares, strict=True)
        self._tally.counts = np.sum(counts, axis=0)
        largest = heapq.nlargest(WORST_IMAGES, (error for share in errors for error in share))
        worst = [(self._samples[-negated], error) for error, negated in largest if error > 0]
        pairs = [pair for share in losses for pair in share]
        labels = sum(count for _, count in pairs)
        loss = math.fsum(value * count for value, count in pairs) / labels if labels else math.nan
        scores = self._tally.scores(self._dataset.scheme.scored)
        return Result(scores, self._tally.counts, len(self._samples), worst, loss)

    def _segmented(self, loaded: Iterator[tuple[np.ndarray, np.ndarray]]) -> _Predictions:
        def add_region(truth: np.ndarray, logits: Tensor, rows: slice, columns: slice) -> None:
            region = truth[rows, columns]
            self._add_loss(logits[None], np.moveaxis(region, 2, 0) if truth.ndim == 3 else region)

        for image, truth in loaded:
            observer = [partial(add_region, truth)] if self._loss else []
            yield image, truth, self.predictor.predict_pixels(image, *observer)

    def _classified(self, loaded: Iterator[tuple[np.ndarray, np.ndarray]]) -> _Predictions:
        predictor = self.predictor
        if not isinstance(predictor, Predictor):  # An ONNX file has its preprocessing inside.
            for image, truth in loaded:
                yield image, truth, predictor.predict_pixels(image).argmax().reshape(1, 1)
            return
        preprocessing = predictor.config.preprocessing

        def model_input(image: np.ndarray) -> Tensor:
            pixels = torch.from_numpy(image).to(predictor.device).permute(2, 0, 1)[None]
            return preprocess(pixels, preprocessing)

        inputs = ((model_input(image), truth) for image, truth in loaded)
        while batch := list(islice(inputs, _CLASSIFIED_AT_ONCE if preprocessing.size else 1)):
            images, truths = zip(*batch, strict=True)
            with torch.inference_mode():
                logits = predictor.model(torch.cat(images))
                # The images of the batch are the rows of one map.
                self._add_loss(logits.T[None, :, :, None], np.concatenate(truths))
            predicted = logits.argmax(1).cpu().numpy().reshape(-1, 1, 1)
            yield from zip(images, truths, predicted, strict=True)

    def _add_loss(self, logits: Tensor, truth: np.ndarray) -> None:
        if self._loss and (labels := int(np.count_nonzero(truth != IGNORED))):
            target = torch.tensor(truth[None], device=logits.device)
            self._losses.append((float(self._loss(logits, target)), labels))


def score_split(
    predictor: Predictor, dataset: Dataset, split: str, progress: bool = False
) -> Result:
    """Every process of a running process group must call this, and gets the same result."""
    scorer = Scorer(predictor, dataset, split)
    shows = progress and not (is_distributed() and dist.get_rank())
    for _ in track(scorer, "scoring", len(scorer), shows):
        pass
    return scorer.result()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
