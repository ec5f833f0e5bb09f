"""What happens between steps: logging, validation, checkpoints and stopping."""

import math
import signal
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from mbaops.data.dataset import Dataset
from mbaops.errors import InputError
from mbaops.models import save
from mbaops.training.callbacks import MovingAverage
from mbaops.training.checkpoints import Checkpoints
from mbaops.training.loop import StepLoop
from mbaops.training.norm_statistics import NormStatistics
from mbaops.training.optimizer import learning_rate
from mbaops.training.report import Report
from mbaops.training.stopping import StopSignals
from mbaops.training.trainer import cudnn_benchmark
from mbaops.training.validation import Validation


class _ValidationStopped(Exception):
    """A signal came during validation, and no callback may take the scores so far for whole."""


class Monitor(Callback):
    """The first callback, so that the others find the step's rate and scores in place.

    It runs in every process; only the first one writes.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        dataset: Dataset,
        stop: StopSignals,
        resources: ExitStack,
        verbose: bool,
    ) -> None:
        self.checkpoints, self.run, self.stop = checkpoints, checkpoints.run, stop
        self.trainer, self.module = checkpoints.trainer, checkpoints.module
        self.config, self.progress = self.module.config, self.module.progress
        self.loop = StepLoop(self.trainer, self.config.steps, self._between_steps)
        self.validation = Validation(self.module, dataset, self._prepare, lambda: stop.received)
        averages = any(isinstance(each, MovingAverage) for each in self.trainer.callbacks)  # type: ignore[attr-defined]
        self._statistics = NormStatistics(self.module, dataset) if averages else None
        self.report = Report(self.trainer, self.module, dataset, self.run, resources)
        self.verbose = verbose
        self._losses: list[torch.Tensor] = []
        self._step_loss: Any = 0.0
        self._is_signalled = False

    def setup(self, *_: Any, **__: Any) -> None:
        """The processes have met, so from here on they stop together."""
        self.stop.hold()
        # An average of the weights lives where the module is now, and Lightning moves that later.
        self.module.to(self.trainer.strategy.root_device)

    def on_fit_start(self, *_: Any) -> None:
        self.checkpoints.restore_callbacks()

    def on_train_start(self, *_: Any) -> None:
        self.checkpoints.restore_optimizer()
        self.loop.skip_to(self.progress.step, self.module.steps_per_epoch)
        self._losses = list(torch.tensor(self.progress.losses, device=self.module.device))
        self.report.start(self.verbose)
        self._agree_on_stopping()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.module.set_learning_rate()

    def on_train_batch_start(self, trainer: Trainer, _: Any, __: Any, batch_idx: int) -> None:
        self.module.begin_batch(batch_idx % self.config.accumulate)

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        # Lightning has divided each loss by the number of batches in a step.
        self._step_loss += outputs["loss"].float()
        if self.loop.is_within_step:
            return
        self.progress.step += 1
        self._losses.append(self._agree_on_stopping(self._step_loss))
        self._step_loss, step, config = 0.0, self.progress.step, self.config
        self.report.add_step(self._losses[-1])
        if step == config.steps or step % (config.val_every or config.steps) == 0:
            self.progress.awaits_validation = True
        elif step % config.log_every == 0:
            self._add_row({})

    def on_validation_epoch_end(self, *_: Any) -> None:
        """The module still holds the weights that were scored, which may be averaged ones."""
        self._agree_on_stopping()
        if self._is_signalled:
            raise _ValidationStopped
        scores, progress = self.validation.scores(), self.progress
        is_best = scores[self.report.metric] >= progress.best_score
        if self.trainer.is_global_zero:
            self.validation.draw(self.run.path / "overlays" / f"step-{progress.step:07d}.jpg")
            if is_best:
                save(self.module.model, self.run.model)
        if is_best:
            progress.best_score, progress.best_step = scores[self.report.metric], progress.step
        progress.awaits_validation = False
        self._add_row(scores)
        if progress.has_stalled(self.report.metric, self.config.patience):
            self.trainer.should_stop = True

    def on_train_end(self, *_: Any) -> None:
        """Where a callback has ended the run, its last weights are scored and saved too."""
        if self._is_signalled:
            return
        last = self.progress.history[-1] if self.progress.history else {}
        if last.get("step") != self.progress.step or self.report.metric not in last:
            self.progress.awaits_validation = True
        if self.progress.awaits_validation:
            self._between_steps()
        self.report.draw()

    def _between_steps(self) -> bool:
        """Returns whether training goes on."""
        if self.progress.awaits_validation:
            # If a signal cuts validation short, the resumed run begins with it.
            self._require_finite()
            self._write_checkpoint()
            # Validation images come in any size, and timing cuDNN on each takes seconds.
            with suppress(_ValidationStopped), cudnn_benchmark(False):
                if not self._is_signalled:
                    self.loop.validate()
                    self._write_checkpoint(with_last=self._statistics is not None)
        elif self._is_signalled or self.checkpoints.is_due:
            self._require_finite()
            self._write_checkpoint()
        return not self._is_signalled

    def _prepare(self) -> None:
        """The module holds the averaged weights, so the trained ones keep their statistics."""

        def must_stop() -> bool:
            self._agree_on_stopping()
            return self._is_signalled

        if self._statistics:
            self._statistics.measure(must_stop)

    def _agree_on_stopping(self, loss: Any = 0.0) -> torch.Tensor:
        """Has every process stop if one was signalled. The same exchange averages their `loss`."""
        if self.trainer.world_size == 1:
            self._is_signalled = bool(self.stop.received)
        else:
            shared = torch.tensor([0.0, bool(self.stop.received)], device=self.module.device)
            shared[0] = loss / self.trainer.world_size
            dist.all_reduce(shared)
            loss, self._is_signalled = shared[0], bool(shared[1])
        if self._is_signalled:
            self.stop.received = self.stop.received or signal.SIGTERM
        return loss

    def _add_row(self, scores: dict[str, float]) -> None:
        step, epoch_length = self.progress.step, self.module.steps_per_epoch
        row: dict[str, float] = {"step": step, "epoch": (step - 1) // epoch_length + 1}
        if self._losses:
            row["loss"] = self._mean_loss()
            row["lr"] = learning_rate(self.config, step - 1, epoch_length)
        self._losses.clear()
        # Ctrl-C also ends a program that reads this output, and the checkpoint is yet to come.
        self.report.add_row(row | scores, prints=self.verbose and not self.stop.received)

    def _write_checkpoint(self, with_last: bool = True) -> None:
        self.progress.losses = [float(loss) for loss in self._losses]
        self.checkpoints.write(with_last)

    def _mean_loss(self) -> float:
        """Only here does a lone host wait for the losses of the steps since the last row."""
        loss = float(torch.stack(self._losses).mean()) if self._losses else 0.0
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}")
        return loss

    def _require_finite(self) -> None:
        self._mean_loss()
        tensors = self.module.model.state_dict().values()
        if not torch.stack([tensor.sum().float() for tensor in tensors]).isfinite().all():
            raise self._diverged("the weights are no longer finite")

    def _diverged(self, symptom: str) -> InputError:
        best = self.progress.best_step
        kept = "" if best is None else f" The best model, of step {best}, is in {self.run.model}."
        or_else = "" if self.trainer.precision == "32-true" else ", or with --precision 32"
        return InputError(
            f"training diverged by step {self.progress.step}: {symptom}.{kept} "
            f"Start again with an --lr below {self.config.lr:g}{or_else}."
        )
