"""Scoring and timing ONNX models on the user's data."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mbaops.data.dataset import Dataset, Source
from mbaops.data.options import DataOptions
from mbaops.data.splits import MissingSplitError
from mbaops.evaluation.pairing import for_dataset, open_split
from mbaops.evaluation.scoring import score_split
from mbaops.export.report import Measurement
from mbaops.inference.onnx_file import OnnxPredictor

_TIMED_RUNS = 9
_LONGEST_SIDE = 2048
# A classifier's image gives one answer, where another gives one for each pixel.
_TRAINING_IMAGES = {"segmentation": 32, "multilabel": 32, "classification": 512}


class Trials:
    """Files that take the same input, measured on the images of one split."""

    def __init__(self, reference: OnnxPredictor, dataset: Dataset, progress: bool) -> None:
        self.reference, self.dataset, self.progress = reference, dataset, progress
        ((self.split, self.samples),) = dataset.splits.items()

    def on_training_images(self, data: Source, options: DataOptions) -> "Trials":
        """The same on some images from all over the train split, or from this one without it."""
        try:
            dataset = open_split(self.reference.config, data, "train", options, self.progress)
        except MissingSplitError:
            dataset = self.dataset
            dataset.notes.append("the data has no train split, so the scored images also calibrate")
        ((split, samples),) = dataset.splits.items()
        count = min(len(samples), _TRAINING_IMAGES[dataset.task])
        chosen = [samples[index * len(samples) // count] for index in range(count)]
        return Trials(self.reference, replace(dataset, splits={split: chosen}), False)

    def inputs(self, most: int | None = None) -> Iterator[np.ndarray]:
        """The images as the files take them. Of a large one it is the middle, to bound memory."""
        sees_whole = self.reference.size or self.reference.config.preprocessing.size
        for sample in self.samples[:: -(-len(self.samples) // (most or len(self.samples)))]:
            pixels, _ = self.dataset.load(sample)
            if not sees_whole:
                top, left = (max(0, side - _LONGEST_SIDE) // 2 for side in pixels.shape[:2])
                pixels = pixels[top : top + _LONGEST_SIDE, left : left + _LONGEST_SIDE]
            yield self.reference.input_for(pixels)

    def score(self, file: OnnxPredictor) -> float:
        scores = score_split(
            for_dataset(file, self.dataset), self.dataset, self.split, self.progress
        ).scores
        return scores.pixel_accuracy if self.dataset.task == "classification" else scores.miou

    def seconds(self, files: Sequence[OnnxPredictor]) -> list[float]:
        """Each file's shortest time for the first image. They take turns, to share any slowdown."""
        images, times = next(self.inputs()), np.empty((_TIMED_RUNS, len(files)))
        for run, index in np.ndindex(times.shape):
            started = time.perf_counter()
            files[index].run(images)
            times[run, index] = time.perf_counter() - started
        return times.min(0).tolist()

    def measure(self, contents: dict[str, bytes]) -> dict[str, Measurement]:
        files = list(map(OnnxPredictor, contents.values()))
        return {
            name: Measurement(self.score(file), seconds, len(contents[name]))
            for name, file, seconds in zip(contents, files, self.seconds(files), strict=True)
        }
