"""`mbaops eval`: a model's scores on one split of a data set."""

import csv
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from mbaops.atomic import atomic_write, make_folder, require_absent
from mbaops.data.dataset import Dataset
from mbaops.data.options import DataOptions
from mbaops.data.tables import text_cell
from mbaops.data.torch_datasets import Normalization, TorchData, as_source
from mbaops.errors import InputError, readable
from mbaops.evaluation.ensemble import ViewEnsemble
from mbaops.evaluation.pairing import for_dataset, open_split
from mbaops.evaluation.pictures import save_comparisons, save_confusion
from mbaops.evaluation.scoring import Result, is_distributed, score_split
from mbaops.inference.onnx_file import OnnxPredictor, is_onnx_file
from mbaops.inference.precision import choose_dtype
from mbaops.inference.predictor import Predictor
from mbaops.models.config import Task

_REPORT_FILES = ("scores.json", "classes.csv", "confusion.png", "worst.jpg")


@dataclass(frozen=True)
class Evaluation:
    """Under torchrun every process gets the same one, and `is_main` in only the first."""

    task: Task
    split: str
    class_names: tuple[str, ...]
    result: Result
    notes: list[str]
    is_main: bool

    def to_json(self) -> dict[str, Any]:
        """The per-class lists follow `class_names`, and hold None for an absent class."""
        scores = self.result.scores.to_json()
        if self.task == "classification":
            scores["accuracy"] = scores["pixel_accuracy"]
        worst = [{"image": sample.name, "error": error} for sample, error in self.result.worst]
        return scores | {
            "images": self.result.images,
            "split": self.split,
            "class_names": list(self.class_names),
            "worst_images": worst,
        }

    def class_rows(self) -> Iterator[tuple[str, float, float, float, int, float]]:
        """Name, IoU, recall, precision, support and Dice."""
        scores = self.result.scores
        columns = (scores.per_class_iou, scores.per_class_recall, scores.per_class_precision)
        return zip(self.class_names, *columns, scores.support, scores.per_class_dice, strict=True)


def evaluate(
    model: nn.Module | str | os.PathLike[str],
    data: str | os.PathLike[str] | TorchData | None = None,
    split: str = "val",
    *,
    images: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    options: DataOptions | None = None,
    normalized: Normalization = None,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    tile: int | None = None,
    device: str = "auto",
    dtype: str | torch.dtype = "float32",
    threshold: float | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Evaluation:
    """Scores a model at the resolution of the labels.

    `model` and its options are as for `Predictor`, or it is an ONNX file from `export_onnx`.
    `images` and `masks` name the files of a layout that is not recognised. `data` may also be torch
    Datasets, and `normalized` the (mean, std) that they have applied, as in `train`.
    `flip` and `scales` average the probabilities over those views. The folder `out` receives the
    scores as JSON and CSV, a picture of the confusion matrix, and one of the worst images.
    """
    with _launched_processes():
        is_main = not is_distributed() or dist.get_rank() == 0
        folder = Path(out).expanduser() if out is not None and is_main else None
        if folder:
            require_absent((folder / name for name in _REPORT_FILES), overwrite)
        predictor = _predictor(model, device, tile, dtype, threshold, flip, scales)
        progress &= is_main
        options = (options or DataOptions()).with_folders(images, masks)
        source = as_source(data, normalized)
        dataset = open_split(predictor.config, source, split, options, progress)
        predictor = for_dataset(predictor, dataset)
        if flip and not dataset.can_mirror:
            side = dataset.scheme.sided[0]
            raise InputError(f"{side!r} names a side, which a mirror changes; leave out --flip")
        (split,) = dataset.splits
        if folder:
            make_folder(folder)
        result = score_split(predictor, dataset, split, progress)
    names = dataset.scheme.names
    evaluation = Evaluation(dataset.task, split, names, result, dataset.notes, is_main)
    if folder:
        _write_report(evaluation, predictor, dataset, folder)
    return evaluation


def _predictor(
    model: Any,
    device: str,
    tile: int | None,
    dtype: str | torch.dtype,
    threshold: float | None,
    flip: bool,
    scales: Sequence[float],
) -> Any:
    if is_onnx_file(model):
        given = {
            "device": device not in ("auto", "cpu"),
            "tile": tile is not None,
            "dtype": choose_dtype(dtype) != torch.float32,
            "threshold": threshold is not None,
            "flip": flip,
            "scales": tuple(scales) != (1.0,),
        }
        for name in filter(given.get, given):
            raise InputError(f"an ONNX file is scored as it is, on the CPU; leave out --{name}")
        return OnnxPredictor.open(model)
    if device == "auto" and is_distributed() and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}"
    predictor = Predictor(model, device, tile, dtype, threshold)
    if flip or tuple(scales) != (1.0,):
        predictor.model = ViewEnsemble(predictor.model, predictor.config.task, scales, flip)
    return predictor


@contextmanager
def _launched_processes() -> Iterator[None]:
    """Joins the other processes that torchrun started, unless the caller already has."""
    must_join = "TORCHELASTIC_RUN_ID" in os.environ and not is_distributed()
    if must_join:
        dist.init_process_group("gloo")
    try:
        yield
    finally:
        if must_join:
            dist.destroy_process_group()


def _write_report(
    evaluation: Evaluation, predictor: Predictor, dataset: Dataset, folder: Path
) -> None:
    """The files replace an earlier report only once all of them are written."""
    with ExitStack() as drafts:
        scores_file, table_file, confusion_file = (
            drafts.enter_context(atomic_write(folder / name)) for name in _REPORT_FILES[:-1]
        )
        scores_file.write_text(json.dumps(evaluation.to_json(), indent=1) + "\n")
        with table_file.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["class", "iou", "recall", "precision", "support", "dice"])
            for name, *values in evaluation.class_rows():
                writer.writerow([text_cell(readable(name)), *map(_number_cell, values)])
        save_confusion(evaluation.result.counts, evaluation.class_names, confusion_file)
        worst_file = folder / _REPORT_FILES[-1]
        if worst := evaluation.result.worst:
            captions = [f"{sample.name}: {error:.1%} wrong" for sample, error in worst]
            save_comparisons(predictor, dataset, [s for s, _ in worst], worst_file, captions)
        else:
            worst_file.unlink(missing_ok=True)


def _number_cell(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.6f}" if isinstance(value, float) else str(value)
