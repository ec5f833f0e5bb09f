"""A run's progress, for its own logs, Lightning's callbacks and loggers, and the terminal."""

import time
from contextlib import ExitStack
from dataclasses import asdict

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from mbaops.data.dataset import Dataset
from mbaops.progress import progress_bar
from mbaops.training.curves import cap_branches, draw_curves
from mbaops.training.logs import Logs, Row, iou_columns, key_metric, tag
from mbaops.training.module import TrainingModule
from mbaops.training.run_folder import RunFolder

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_PLOTS = 60


class Report:
    """Every process keeps the history and serves its callbacks; only the first one writes."""

    def __init__(
        self,
        trainer: Trainer,
        module: TrainingModule,
        dataset: Dataset,
        run: RunFolder,
        resources: ExitStack,
    ) -> None:
        self.trainer, self.module, self.resources = trainer, module, resources
        self.config, self.history = module.config, module.progress.history
        self.metric, self.folder = key_metric(dataset.task), run.path
        self.caps = cap_branches(module.model)
        self.logs = Logs(run.path, [*self._scales(), *iou_columns(dataset)])
        self.loggers = trainer.loggers
        # Callbacks may need a logger, and then write to the run's TensorBoard.
        trainer.loggers = self.loggers or [self.logs]

    def start(self, verbose: bool) -> None:
        """A resumed run's callbacks find the last scores, as they would in an unbroken one."""
        for row in [row for row in self.history if self.metric in row][-1:]:
            self._publish(_tagged(row))
        now, step = time.monotonic(), self.module.progress.step
        self.next_line, self.next_plot = now + _SECONDS_BETWEEN_LINES, now + _SECONDS_BETWEEN_PLOTS
        self.bar = progress_bar(verbose and not self.trainer.progress_bar_callback)
        self.task = self.bar.add_task("training", total=self.config.steps, completed=step)
        if not self.bar.disable:
            self.resources.enter_context(self.bar)
        if self.trainer.is_global_zero:
            self.logs.start(self.history)
            for logger in self.loggers:
                logger.log_hyperparams(asdict(self.config))

    def add_step(self, loss: Tensor) -> None:
        self._publish({tag("loss"): loss})
        self.bar.advance(self.task)

    def add_row(self, row: Row, prints: bool) -> None:
        row = row | self._scales()
        self.history.append(row)
        step, metrics = int(row["step"]), _tagged(row)
        self._publish({name: value for name, value in metrics.items() if name != tag("loss")})
        if not self.trainer.is_global_zero:
            return
        self.logs.add(row, metrics)
        for logger in self.loggers:
            logger.log_metrics(dict(metrics), step)
            logger.save()

        now, validated = time.monotonic(), self.metric in row
        loss = f"  loss {row['loss']:.4f}" if "loss" in row else ""
        self.bar.update(self.task, description=f"training{loss}")
        if prints and (validated or (self.bar.disable and now >= self.next_line)):
            line = f"step {step}/{self.config.steps}{loss}"
            if validated:
                name = "mIoU" if self.metric == "miou" else "accuracy"
                line += f"  val loss {row['val_loss']:.4f}  val {name} {row[self.metric]:.4f}"
            self.bar.console.print(line)
            self.next_line = now + _SECONDS_BETWEEN_LINES
        if now >= self.next_plot:
            self.draw()

    def draw(self) -> None:
        if self.trainer.is_global_zero:
            branches = [name for names in self.caps.values() for name in names]
            draw_curves(self.history, self.metric, branches, self.folder)
        self.next_plot = time.monotonic() + _SECONDS_BETWEEN_PLOTS

    def _scales(self) -> Row:
        scales = [scale for cap in self.caps for scale in cap.scales().tolist()]
        return {f"scale_{branch}": scale for branch, scale in enumerate(scales, 1)}

    def _publish(self, metrics: dict[str, float] | dict[str, Tensor]) -> None:
        """Each name also goes with underscores, as a slash in a file's name would make a folder."""
        published = self.trainer.callback_metrics
        for name, value in metrics.items():
            tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.double)
            published[name] = published[name.replace("/", "_")] = tensor


def _tagged(row: Row) -> Row:
    return {tag(name): value for name, value in row.items() if name != "step"}
