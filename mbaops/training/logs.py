"""A run's history as CSV and as TensorBoard events, and the names that it goes under."""

import csv
import io
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from mbaops.atomic import append, write_file
from mbaops.data.dataset import Dataset
from mbaops.errors import printable
from mbaops.models.config import Task

Row = dict[str, float]
SCORES = ("miou", "mpa", "fwiou", "pixel_accuracy", "dice")
IOU_PREFIX = "iou/"


def key_metric(task: Task) -> str:
    """The score by which the best model is chosen."""
    return "pixel_accuracy" if task == "classification" else "miou"


def iou_columns(dataset: Dataset) -> list[str]:
    names = () if dataset.task == "classification" else dataset.scheme.names
    return [IOU_PREFIX + printable(name) for name in names]


def tag(column: str) -> str:
    """What TensorBoard, callbacks and loggers call a column of metrics.csv."""
    if column in SCORES or column.startswith(("val_", IOU_PREFIX)):
        return f"val/{column.removeprefix('val_')}"
    return f"cap/{column}" if column.startswith("scale_") else f"train/{column}"


class Logs(Logger):
    """Each row reaches the files whole or not at all.

    TensorBoard's own writer cannot promise that, and it fails on a path that is not UTF-8.
    """

    # With these, ModelCheckpoint's default folder is `checkpoints` in the run's.
    name = version = ""  # type: ignore[assignment]

    def __init__(self, folder: Path, more_columns: Sequence[str]) -> None:
        super().__init__()
        self.folder, self.table = folder, folder / "metrics.csv"
        self.columns = ["step", "epoch", "loss", "lr", *SCORES, "val_loss", *more_columns]
        self.board: Path | None = None

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def start(self, history: list[Row]) -> None:
        """Whatever a killed run logged after its checkpoint is dropped."""
        write_file(self.table, _line(self.columns) + "".join(map(self._cells, history)))
        # This event has TensorBoard forget the later steps of earlier files.
        step = int(history[-1]["step"]) + 1 if history else 0
        restart = Event(step=step, session_log=SessionLog(status=SessionLog.START))
        self.board = self.folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        write_file(self.board, _record(Event(file_version="brain.Event:2")) + _record(restart))

    def add(self, row: Row, tagged: Row) -> None:
        append(self.table, self._cells(row))
        self.log_metrics(tagged, int(row["step"]))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Writes to TensorBoard only, and only in the process that has started these logs."""
        if self.board:
            event = Event(step=step)
            for name, value in metrics.items():
                event.summary.value.add(tag=name, simple_value=float(value))
            append(self.board, _record(event))

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's config.yaml has them."""

    def _cells(self, row: Row) -> str:
        return _line(row.get(name, "") for name in self.columns)


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue()


def _record(event: Event) -> bytes:
    event.wall_time = time.time()
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
