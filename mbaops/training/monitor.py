"""What happens between steps: logging, validation, checkpoints and the progress bar."""

import math
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from mbaops.data.dataset import Dataset
from mbaops.errors import InputError
from mbaops.evaluation.pictures import comparison, save_sheet
from mbaops.evaluation.scoring import score_split
from mbaops.inference.predictor import Predictor
from mbaops.models import save
from mbaops.nn.cap import CAPConcat
from mbaops.progress import progress_bar
from mbaops.training.logs import SCORES, Logs, Row
from mbaops.training.module import TrainingModule
from mbaops.training.run_folder import RunFolder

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
        resources: ExitStack,
        verbose: bool,
    ) -> None:
        self.module, self.dataset, self.run, self.resources = module, dataset, run, resources
        self.config, self.progress, self.verbose = module.config, module.progress, verbose
        self.metric = "pixel_accuracy" if dataset.task == "classification" else "miou"
        self.caps = [layer for layer in module.model.modules() if isinstance(layer, CAPConcat)]
        self.losses: list[torch.Tensor] = []
        self.logs: Logs | None = None
        self.bar = progress_bar(verbose)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        now = time.monotonic()
        self.next_checkpoint = now + self.config.checkpoint_seconds
        self.next_line, self.next_plot = now + _SECONDS_BETWEEN_LINES, now + _SECONDS_BETWEEN_PLOTS
        if trainer.is_global_zero:
            step = self.progress.step
            self.logs = Logs(self.run.path, self.progress.history, step, list(self._scales()))
            self.resources.callback(self.logs.close)
            self.task = self.bar.add_task("training", total=self.config.steps, completed=step)
            if step == 0:
                self.run.write_checkpoint(self.module.checkpoint())
            if not self.bar.disable:
                self.resources.enter_context(self.bar)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.progress.step += 1
        self.losses.append(outputs["loss"])
        step, config = self.progress.step, self.config
        validates = step == config.steps or step % (config.val_every or config.steps) == 0
        if validates or step % config.log_every == 0:
            row = self._training_row(trainer)
            if validates:
                row |= self._validate(trainer)
            if self.logs:
                self._report(self.logs, row)
        if self.logs:
            self.bar.advance(self.task)
            if validates or time.monotonic() >= self.next_checkpoint:
                self._save_checkpoint(is_best=validates and self._is_best(row[self.metric]))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Lightning raises this between steps, when the state is whole.
        if isinstance(exception, SIGTERMException) and self.logs:
            self._save_checkpoint(is_best=False)

    def _training_row(self, trainer: Trainer) -> Row:
        """Only here does the host wait for the losses of the steps since the last row."""
        loss = float(trainer.strategy.reduce(torch.stack(self.losses).float().mean()))
        self.losses.clear()
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}")
        step, rate = self.progress.step, self.module.learning_rate
        epoch = (step - 1) // self.module.steps_per_epoch + 1
        return {"step": step, "epoch": epoch, "loss": loss, "lr": rate} | self._scales()

    def _scales(self) -> Row:
        scales = [scale for cap in self.caps for scale in cap.scales().tolist()]
        return {f"scale_{branch}": scale for branch, scale in enumerate(scales, 1)}

    def _validate(self, trainer: Trainer) -> Row:
        model = self.module.model
        if trainer.world_size > 1:
            # Every process must score the model that is saved, running statistics included.
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)
        self._require_finite_weights()
        predictor = Predictor(model, self.module.device)
        scores = score_split(predictor, self.dataset, "val").scores
        if self.logs and self.dataset.task != "classification":
            samples = self.dataset.splits["val"]
            fixed = samples[:: max(1, len(samples) // _OVERLAYS)][:_OVERLAYS]
            panels = [panel for s in fixed for panel in comparison(predictor, self.dataset, s)]
            folder = self.run.path / "overlays"
            folder.mkdir(exist_ok=True)
            save_sheet(panels, 3, folder / f"step-{self.progress.step:07d}.jpg")
        return {name: getattr(scores, name) for name in SCORES}

    def _report(self, logs: Logs, row: Row) -> None:
        logs.add(row)
        now, step, validated = time.monotonic(), self.progress.step, self.metric in row
        self.bar.update(self.task, description=f"training, loss {row['loss']:.3f}")
        if self.verbose and (validated or (self.bar.disable and now >= self.next_line)):
            name = "mIoU" if self.metric == "miou" else "accuracy"
            score = f"  val {name} {row[self.metric]:.4f}" if validated else ""
            self.bar.console.print(
                f"step {step}/{self.config.steps}  loss {row['loss']:.4f}{score}"
            )
            self.next_line = now + _SECONDS_BETWEEN_LINES
        if step == self.config.steps or now >= self.next_plot:
            logs.draw()
            self.next_plot = now + _SECONDS_BETWEEN_PLOTS

    def _is_best(self, score: float) -> bool:
        is_best = score >= self.progress.best_score
        if is_best:
            self.progress.best_score, self.progress.best_step = score, self.progress.step
        return is_best

    def _save_checkpoint(self, is_best: bool) -> None:
        """The checkpoint comes last: a run killed before it repeats the steps that it lost."""
        started = time.monotonic()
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
