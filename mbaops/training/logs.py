"""A run's history as CSV, as TensorBoard events and as pictures."""

import io
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from mbaops.atomic import append, atomic_write, write_file

Row = dict[str, float]
SCORES = ("miou", "mpa", "fwiou", "pixel_accuracy")


class Logs:
    """Appends to `history`. Whatever a killed run logged after its checkpoint is dropped.

    Each row reaches the files whole or not at all. TensorBoard's own writer cannot promise that,
    and it fails on a path that is not UTF-8.
    """

    def __init__(self, folder: Path, history: list[Row], scales: Sequence[str]) -> None:
        self.folder, self.history, self.scales = folder, history, scales
        self.columns = ["step", "epoch", "loss", "lr", *SCORES, *scales]
        self.table = folder / "metrics.csv"
        self.board = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        write_file(self.table, ",".join(self.columns) + "\r\n" + "".join(map(self._line, history)))
        # This event has TensorBoard forget the later steps of earlier files.
        step = int(history[-1]["step"]) + 1 if history else 0
        restart = Event(step=step, session_log=SessionLog(status=SessionLog.START))
        write_file(self.board, _record(Event(file_version="brain.Event:2")) + _record(restart))

    def add(self, row: Row) -> None:
        self.history.append(row)
        append(self.table, self._line(row))
        event = Event(step=int(row["step"]))
        for name, value in row.items():
            if name != "step":
                group = "val" if name in SCORES else "cap" if name in self.scales else "train"
                event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
        append(self.board, _record(event))

    def draw(self) -> None:
        self._plot("curves.png", {"training loss": ["loss"], "validation": SCORES})
        if self.scales:
            self._plot("cap_scales.png", {"CAP scales": self.scales})

    def _line(self, row: Row) -> str:
        return ",".join(str(row.get(name, "")) for name in self.columns) + "\r\n"

    def _plot(self, file_name: str, panels: dict[str, Sequence[str]]) -> None:
        from matplotlib.figure import Figure

        figure = Figure((10, 4))
        figure.subplots_adjust(0.07, 0.12, 0.98, 0.92)
        for index, (title, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index, title=title, xlabel="step")
            for name in names:
                rows = [row for row in self.history if name in row]
                style = ".-" if len(rows) < 50 else "-"
                axes.plot([r["step"] for r in rows], [r[name] for r in rows], style, label=name)
            axes.grid(alpha=0.3)
            if len(names) > 1:
                axes.legend(fontsize=8, loc="lower right")
        with atomic_write(self.folder / file_name, durable=False) as draft:
            figure.savefig(draft)


def _record(event: Event) -> bytes:
    event.wall_time = time.time()
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
