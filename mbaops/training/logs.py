"""A run's history as CSV, as TensorBoard events and as pictures."""

import csv
from collections.abc import Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from mbaops.atomic import atomic_write

Row = dict[str, float]
SCORES = ("miou", "mpa", "fwiou", "pixel_accuracy")


class Logs:
    """Appends to `history`. Whatever a killed run logged after its checkpoint is dropped."""

    def __init__(self, folder: Path, history: list[Row], step: int, scales: Sequence[str]) -> None:
        self.folder, self.history, self.scales = folder, history, scales
        self.file = (folder / "metrics.csv").open("w", newline="", buffering=1)
        self.table = csv.DictWriter(self.file, ["step", "epoch", "loss", "lr", *SCORES, *scales])
        self.table.writeheader()
        self.table.writerows(history)
        self.board = SummaryWriter(folder / "tensorboard", purge_step=step + 1, flush_secs=30)

    def add(self, row: Row) -> None:
        self.history.append(row)
        self.table.writerow(row)
        for name, value in row.items():
            if name != "step":
                group = "val" if name in SCORES else "cap" if name in self.scales else "train"
                self.board.add_scalar(f"{group}/{name}", value, row["step"])

    def draw(self) -> None:
        self._plot("curves.png", {"training loss": ["loss"], "validation": SCORES})
        if self.scales:
            self._plot("cap_scales.png", {"CAP scales": self.scales})

    def close(self) -> None:
        with self.file:
            self.board.close()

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
