"""What happens between steps: logging, validation, checkpoints, stopping and the progress bar."""

import math
import signal
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from mbaops.data.dataset import Dataset
from mbaops.errors import InputError
from mbaops.evaluation.pictures import save_comparisons
from mbaops.evaluation.scoring import score_split
from mbaops.inference.predictor import Predictor
from mbaops.models import save
from mbaops.nn.cap import CAPConcat
from mbaops.progress import progress_bar
from mbaops.training.logs import SCORES, Logs, Row
from mbaops.training.module import TrainingModule
from mbaops.training.optimizer import learning_rate
from mbaops.training.run_folder import RunFolder
from mbaops.training.stopping import StopSignals
from mbaops.training.trainer import cudnn_benchmark

_OVERLAYS = 4
_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_PLOTS = 60
# A large model is saved less often, so that saving takes at most a twentieth of the time.
_TRAINING_PER_SAVING = 20


class Monitor(Callback):
    """Runs in every process; only the first one writes."""

    def __init__(
        self,
        module: TrainingModule,
        dataset: Dataset,
        run: RunFolder,
        stop: StopSignals,
        resources: ExitStack,
        verbose: bool,
    ) -> None:
        self.module, self.dataset, self.run, self.resources = module, dataset, run, resources
        self.config, self.progress, self.verbose = module.config, module.progress, verbose
        self.stop = stop
        self.metric = "pixel_accuracy" if dataset.task == "classification" else "miou"
        self.caps = [layer for layer in module.model.modules() if isinstance(layer, CAPConcat)]
        self.losses: list[torch.Tensor] = []
        self.logs: Logs | None = None
        self.bar = progress_bar(verbose)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The processes have met, so from here on they stop together."""
        self.stop.hold()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        now, step = time.monotonic(), self.progress.step
        self.next_checkpoint = now + self.config.checkpoint_seconds
        self.next_line, self.next_plot = now + _SECONDS_BETWEEN_LINES, now + _SECONDS_BETWEEN_PLOTS
        self.losses = list(torch.tensor(self.progress.losses, device=self.module.device))
        if trainer.is_global_zero:
            self.logs = Logs(self.run.path, self.progress.history, list(self._scales()))
            self.task = self.bar.add_task("training", total=self.config.steps, completed=step)
            if not self.bar.disable:
                self.resources.enter_context(self.bar)
        self._agree_on_stopping(trainer)
        if self.progress.awaits_validation:
            self._validate_and_save(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.progress.step += 1
        self.losses.append(self._agree_on_stopping(trainer, outputs["loss"].float()))
        step, config = self.progress.step, self.config
        if self.logs:
            self.bar.advance(self.task)
        if step == config.steps or step % (config.val_every or config.steps) == 0:
            self.progress.awaits_validation = True
            self._validate_and_save(trainer)
            return
        if step % config.log_every == 0:
            self._report(self._training_row())
        if trainer.should_stop or time.monotonic() >= self.next_checkpoint:
            self._save_checkpoint(is_best=False)

    def _agree_on_stopping(self, trainer: Trainer, loss: Any = 0.0) -> torch.Tensor:
        """Has every process stop if one was signalled. The same exchange averages their `loss`."""
        if trainer.world_size == 1:
            trainer.should_stop = bool(self.stop.received)
            return loss
        shared = torch.tensor([0.0, bool(self.stop.received)], device=self.module.device)
        shared[0] = loss / trainer.world_size
        dist.all_reduce(shared)
        if shared[1]:
            self.stop.received = self.stop.received or signal.SIGTERM
            trainer.should_stop = True
        return shared[0]

    def _validate_and_save(self, trainer: Trainer) -> None:
        """A signal cuts validation short. The resumed run then begins with it."""
        row = self._training_row()
        if not trainer.should_stop:
            # Validation images come in any size, and timing cuDNN on each takes seconds.
            with cudnn_benchmark(False):
                row |= self._validate(trainer)
        if self.metric in row:
            self.progress.awaits_validation = False
            self._report(row)
        self._save_checkpoint(is_best=self.metric in row and self._is_best(row[self.metric]))

    def _training_row(self) -> Row:
        """Only here does a lone host wait for the losses of the steps since the last row."""
        step, epoch_length = self.progress.step, self.module.steps_per_epoch
        row: Row = {"step": step, "epoch": (step - 1) // epoch_length + 1}
        if self.losses:
            row["loss"] = float(torch.stack(self.losses).mean())
            row["lr"] = learning_rate(self.config, step - 1, epoch_length)
            if not math.isfinite(row["loss"]):
                raise self._diverged(f"the loss is {row['loss']}")
        return row | self._scales()

    def _scales(self) -> Row:
        scales = [scale for cap in self.caps for scale in cap.scales().tolist()]
        return {f"scale_{branch}": scale for branch, scale in enumerate(scales, 1)}

    def _validate(self, trainer: Trainer) -> Row:
        """The scores, or nothing if a signal came meanwhile."""
        model = self.module.model
        if trainer.world_size > 1:
            # Every process must score the model that is saved, running statistics included.
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)
        self._require_finite_weights()
        predictor = Predictor(model, self.module.device)
        scores = score_split(
            predictor, self.dataset, "val", until=lambda: self.stop.received
        ).scores
        self._agree_on_stopping(trainer)
        if trainer.should_stop:
            return {}
        if self.logs and self.dataset.task != "classification":
            samples = self.dataset.splits["val"]
            fixed = samples[:: max(1, len(samples) // _OVERLAYS)][:_OVERLAYS]
            path = self.run.path / "overlays" / f"step-{self.progress.step:07d}.jpg"
            save_comparisons(predictor, self.dataset, fixed, path)
        return {name: getattr(scores, name) for name in SCORES}

    def _report(self, row: Row) -> None:
        self.losses.clear()
        if not self.logs:
            return
        self.logs.add(row)
        now, step, validated = time.monotonic(), self.progress.step, self.metric in row
        loss = f"  loss {row['loss']:.4f}" if "loss" in row else ""
        self.bar.update(self.task, description=f"training{loss}")
        # Ctrl-C also ends a program that reads this output, and the checkpoint is yet to come.
        prints = self.verbose and not self.stop.received
        if prints and (validated or (self.bar.disable and now >= self.next_line)):
            name = "mIoU" if self.metric == "miou" else "accuracy"
            score = f"  val {name} {row[self.metric]:.4f}" if validated else ""
            self.bar.console.print(f"step {step}/{self.config.steps}{loss}{score}")
            self.next_line = now + _SECONDS_BETWEEN_LINES
        if step == self.config.steps or now >= self.next_plot:
            self.logs.draw()
            self.next_plot = now + _SECONDS_BETWEEN_PLOTS

    def _is_best(self, score: float) -> bool:
        is_best = score >= self.progress.best_score
        if is_best:
            self.progress.best_score, self.progress.best_step = score, self.progress.step
        return is_best

    def _save_checkpoint(self, is_best: bool) -> None:
        """The checkpoint comes last: a run killed before it repeats the steps that it lost."""
        if not self.logs:
            return
        started = time.monotonic()
        self.progress.losses = [float(loss) for loss in self.losses]
        self._require_finite_weights()
        if is_best:
            save(self.module.model, self.run.model)
        save(self.module.model, self.run.last)
        self.run.write_checkpoint(self.module.checkpoint())
        now = time.monotonic()
        pause = self.config.checkpoint_seconds
        self.next_checkpoint = now + (pause and max(pause, _TRAINING_PER_SAVING * (now - started)))

    def _require_finite_weights(self) -> None:
        tensors = self.module.model.state_dict().values()
        if not torch.stack([tensor.sum().float() for tensor in tensors]).isfinite().all():
            raise self._diverged("the weights are no longer finite")

    def _diverged(self, symptom: str) -> InputError:
        best = self.progress.best_step
        kept = "" if best is None else f" The best model, of step {best}, is in {self.run.model}."
        or_else = "" if self.module.trainer.precision == "32-true" else ", or with --precision 32"
        return InputError(
            f"training diverged by step {self.progress.step}: {symptom}.{kept} "
            f"Start again with an --lr below {self.config.lr:g}{or_else}."
        )
