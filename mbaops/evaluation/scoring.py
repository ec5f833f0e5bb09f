"""Running a predictor over a split. Processes share the images, and each is counted once."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mbaops.data.dataset import Dataset
from mbaops.data.lookahead import read_ahead
from mbaops.data.samples import Sample
from mbaops.evaluation.metrics import ConfusionMatrix, MultilabelCounts, Scores
from mbaops.inference.predictor import Predictor
from mbaops.inference.preprocessing import preprocess
from mbaops.progress import track

WORST_IMAGES = 8
_CLASSIFIED_AT_ONCE = 32


@dataclass(frozen=True)
class Result:
    """`worst` pairs the images that have the largest share of wrong pixels with that share."""

    scores: Scores
    counts: np.ndarray
    images: int
    worst: list[tuple[Sample, float]]


def score_split(
    predictor: Predictor,
    dataset: Dataset,
    split: str,
    progress: bool = False,
    until: Callable[[], object] = lambda: False,
) -> Result:
    """Every process of a running process group must call this, and gets the same result.

    A process leaves out the rest of its images once `until()` is true.
    """
    samples = dataset.splits[split]
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
    own = range(rank, len(samples), world_size)
    classes = len(dataset.scheme.names)
    tally = MultilabelCounts(classes) if dataset.task == "multilabel" else ConfusionMatrix(classes)
    pairs = _predictions(predictor, dataset, samples[rank::world_size])
    pairs = takewhile(lambda _: not until(), pairs)
    errors = [
        (tally.add(*pair), -index)
        for pair, index in zip(
            track(pairs, "scoring", len(own), progress and rank == 0), own, strict=False
        )
    ]
    errors = heapq.nlargest(WORST_IMAGES, errors)
    if world_size > 1:
        shares: list[Any] = [None] * world_size
        dist.all_gather_object(shares, (tally.counts, errors))
        tally.counts = np.sum([counts for counts, _ in shares], axis=0)
        errors = heapq.nlargest(WORST_IMAGES, (error for _, share in shares for error in share))
    worst = [(samples[-negated], error) for error, negated in errors if error > 0]
    return Result(tally.scores(dataset.scheme.scored), tally.counts, len(samples), worst)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _predictions(
    predictor: Predictor, dataset: Dataset, samples: Sequence[Sample]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Truth and prediction for each sample."""
    # On the CPU the model keeps every core busy, and a decoding thread would only stall it.
    loaded = (map if predictor.device.type == "cpu" else read_ahead)(dataset.load, samples)
    if dataset.task != "classification":
        for image, truth in loaded:
            yield truth, predictor.predict_pixels(image)
        return

    def model_input(image: np.ndarray) -> torch.Tensor:
        pixels = torch.from_numpy(image).to(predictor.device).permute(2, 0, 1)[None]
        return preprocess(pixels, predictor.config.preprocessing)

    inputs = ((model_input(image), truth) for image, truth in loaded)
    group = _CLASSIFIED_AT_ONCE if predictor.config.preprocessing.size else 1
    while batch := list(islice(inputs, group)):
        images, truths = zip(*batch, strict=True)
        with torch.inference_mode():
            predicted = predictor.model(torch.cat(images)).argmax(1).cpu().numpy()
        yield from zip(truths, predicted.reshape(-1, 1, 1), strict=True)
