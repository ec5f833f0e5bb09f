"""Prediction over files, folders and video, with decoding and encoding beside the model."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from torch import nn

from mbaops.data.lookahead import started_ahead
from mbaops.data.pixels import Pixels, read_pixels
from mbaops.errors import InputError, explain
from mbaops.extras import require
from mbaops.inference.overlay import overlay
from mbaops.inference.plan import Source, find_sources
from mbaops.inference.predictor import Prediction, Predictor
from mbaops.inference.results import ResultFolder, Row
from mbaops.progress import progress_bar


@dataclass
class PredictReport:
    """What `predict` did. `failures` has a message for each file that could not be read."""

    out: Path
    images: int = 0
    frames: int = 0
    failures: list[str] = field(default_factory=list)
    seconds: float = 0.0
    model_seconds: float = 0.0

    def __str__(self) -> str:
        counts = {"images": self.images, "video frames": self.frames}
        done = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        failed = f"; {len(self.failures)} of the files could not be read" if self.failures else ""
        return f"Predicted {done or 'nothing'} in {self.seconds:.1f} s into {self.out}{failed}"


def predict(
    model: nn.Module | str | os.PathLike[str],
    inputs: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    device: str = "auto",
    tile: int | None = None,
    dtype: str | torch.dtype = "float32",
    threshold: float | None = None,
    probabilities: bool = False,
    overlays: bool = True,
    overwrite: bool = False,
    progress: bool = True,
) -> PredictReport:
    """Predicts every image and video in `inputs`, and writes masks and overlays below `out`.

    With `probabilities` it writes those too. A GeoTIFF's results keep its georeference.
    A file that cannot be read is listed in the report, and the others go on. Results of an earlier
    run are replaced only with `overwrite`. The model and its options are as for `Predictor`.
    """
    out = Path(out)
    sources = find_sources([inputs] if isinstance(inputs, str | os.PathLike) else inputs, out)
    if any(source.is_video for source in sources):
        require("train", "av")
    predictor = Predictor(model, device, tile, dtype, threshold)
    results = ResultFolder(out, predictor.config, overlays, probabilities)
    started = time.perf_counter()
    try:
        results.claim(sources, overwrite)
        with progress_bar(progress) as bar:
            run = _Run(predictor, results, bar)
            run.predict_all(sources)
    except OSError as error:
        raise InputError(f"cannot write the results: {explain(error)}") from error
    run.report.seconds = time.perf_counter() - started
    return run.report


class _Background:
    """Runs jobs on `threads` threads, with a bound on the unfinished ones and so on memory."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._limit = threads
        self._pending: deque[Future[Any]] = deque()

    def __enter__(self) -> "_Background":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()
        while failure is None and self._pending:
            self._pending.popleft().result()

    def submit(self, job: Callable[[], None]) -> None:
        """Starts `job`. Errors of earlier jobs are raised here, or on leaving the block."""
        self._pending.append(self._pool.submit(job))
        if len(self._pending) > self._limit:
            self._pending.popleft().result()

    def ahead(self, jobs: Iterable[Callable[[], Any]]) -> Iterator[Future[Any]]:
        """The jobs' futures in order, each started before it is asked for."""
        return started_ahead(self._pool, jobs, self._limit)


class _Run:
    def __init__(self, predictor: Predictor, results: ResultFolder, bar: Progress) -> None:
        self.predictor, self.results, self.bar = predictor, results, bar
        self.report = PredictReport(results.root)
        self._classifies = predictor.config.task == "classification"
        self._preprocessing = predictor.config.preprocessing
        self._rows: list[Row] = []

    def predict_all(self, sources: Sequence[Source]) -> None:
        images = [source for source in sources if not source.is_video]
        if images:
            self._predict_images(images)
        for video in (source for source in sources if source.is_video):
            try:
                self._predict_video(video)
            except InputError as error:
                self.report.failures.append(str(error))
        if self._rows:
            self.results.write_table(self._rows)

    def _predict_images(self, sources: Sequence[Source]) -> None:
        # One thread keeps up with a model on the CPU; a GPU outruns several.
        threads = 1 if self.predictor.device.type == "cpu" else 4
        with _Background(threads) as readers, _Background(threads) as writers:
            decoded = readers.ahead(
                partial(read_pixels, s.path, self._preprocessing) for s in sources
            )
            task = self.bar.add_task("Images", total=len(sources))
            for source, future in zip(sources, decoded, strict=True):
                try:
                    pixels = future.result()
                except InputError as error:
                    self.report.failures.append(str(error))
                else:
                    prediction = self._predict(pixels)
                    if self._classifies:
                        self._rows.append((source.path, None, prediction.mask))
                    else:
                        writers.submit(
                            partial(self._write_image, source, pixels.values, prediction)
                        )
                    self.report.images += 1
                self.bar.advance(task)

    def _predict_video(self, source: Source) -> None:
        """The frames before a damaged one are kept, unless they would replace earlier results."""
        from mbaops.inference.video import Frame, VideoReader, write_video

        def write(index: int, frame: Frame, prediction: Prediction) -> None:
            write_results(index, prediction)
            if self.results.overlays:
                encoder.write(self._overlay(frame.pixels, prediction), frame)

        replaces, rows, count = self.results.has_results(source), [], 0
        with ExitStack() as stack:
            video = stack.enter_context(VideoReader(source.path, self._preprocessing))
            if not self._classifies:
                write_results = stack.enter_context(self.results.frames(source))
            if self.results.overlays:
                encoder = stack.enter_context(write_video(self.results.overlay_path(source), video))
            # Frames are decoded and encoded in order, so each side has one thread.
            reader = stack.enter_context(_Background(1))
            writer = stack.enter_context(_Background(1))
            task = self.bar.add_task("Video frames", total=video.length)
            for future in reader.ahead(itertools.repeat(video.read)):
                if (frame := future.result()) is None:
                    break
                prediction = self._predict(Pixels(frame.pixels, None))
                if self._classifies:
                    rows.append((source.path, count, prediction.mask))
                else:
                    writer.submit(partial(write, count, frame, prediction))
                count += 1
                self.bar.advance(task)
            if count == 0:
                raise InputError(f"{source.path}: holds no frame that can be read")
            failure = f"{source.path}: {video.damage}; only {count} frames could be read"
            if video.damage and replaces and not self._classifies:
                raise InputError(f"{failure}, so its earlier results stay")
        self._rows += rows
        self.report.frames += count
        if video.damage:
            raise InputError(failure)

    def _predict(self, pixels: Pixels) -> Prediction:
        started = time.perf_counter()
        (prediction,) = self.predictor.predict_group([pixels], self.results.probabilities)
        self.report.model_seconds += time.perf_counter() - started
        return prediction

    def _write_image(self, source: Source, pixels: np.ndarray, prediction: Prediction) -> None:
        self.results.write(source, prediction)
        if self.results.overlays:
            self.results.write_overlay(source, self._overlay(pixels, prediction))

    def _overlay(self, pixels: np.ndarray, prediction: Prediction) -> np.ndarray:
        return overlay(pixels, prediction.mask, self.predictor.config.palette)
