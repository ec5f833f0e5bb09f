"""Lightning's loop, started at any step and with a pause between steps.

This is the one file that reaches into Lightning's private parts. Its own way of resuming repeats
or drops a step, and its schedule of validations cannot begin with one.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.trainer import call


class StepLoop(_TrainingEpochLoop):
    """Takes the place of `trainer`'s loop over an epoch, and leaves validating to `between_steps`.

    That is called after each optimiser step, and before the first. If it returns False, training
    ends without the hooks that end an epoch.
    """

    def __init__(self, trainer: Trainer, steps: int, between_steps: Callable[[], bool]) -> None:
        super().__init__(trainer, max_steps=steps)
        self._between_steps = between_steps
        self._has_begun = self._is_cut_short = False
        trainer.fit_loop.epoch_loop = self

    def skip_to(self, step: int, steps_per_epoch: int) -> None:
        """Sets the counters as they were when `step` had ended, and its epoch had not yet."""
        if step == 0:
            return
        epoch, parts = (step - 1) // steps_per_epoch, self.trainer.accumulate_grad_batches
        self.batch_progress.total.increment_by(step * parts)  # type: ignore[attr-defined]
        self.batch_progress.current.increment_by((step - epoch * steps_per_epoch) * parts)  # type: ignore[attr-defined]
        self.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
        self._batches_that_stepped = step
        epochs = self.trainer.fit_loop.epoch_progress
        for counters in (epochs.total, epochs.current):
            counters.increment_by(epoch)
        epochs.increment_ready()
        epochs.increment_started()
        self.trainer.fit_loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH

    def validate(self) -> None:
        """Runs Lightning's validation loop, with all of its hooks."""
        trainer, metrics = self.trainer, self.trainer._logger_connector
        # DDP would have the processes wait for each other, and they differ in their images.
        trainer.strategy.validation_step = trainer.lightning_module.validation_step  # type: ignore[method-assign]
        trainer.validating, is_first = True, metrics._first_loop_iter
        try:
            self.val_loop.run()
        finally:
            trainer.training, metrics._first_loop_iter = True, is_first

    @property
    def is_within_step(self) -> bool:
        """Whether gradients are still being accumulated."""
        return not self._accumulated_batches_reached()

    @property
    def done(self) -> bool:
        return self._is_cut_short or (super().done and not self.is_within_step)

    def run(self, data_fetcher: Any) -> None:
        super().run(data_fetcher)
        if self._is_cut_short:
            raise StopIteration  # The loop over the epochs takes this as its end.

    def reset(self) -> None:
        if self._has_begun:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        if not self._has_begun:
            self._has_begun, self._is_cut_short = True, not self._between_steps()

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self.is_within_step:
            self._is_cut_short = not self._between_steps()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return False


class QuietTrainer(Trainer):
    """Leaves signals alone. Lightning's handler starts a broadcast, which can deadlock."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def allow_unused_parameters(trainer: Trainer) -> None:
    """Other people's networks may have parts that the logits do not depend on."""
    trainer.strategy._ddp_kwargs["find_unused_parameters"] = True  # type: ignore[attr-defined]


def callback_state(trainer: Trainer) -> dict[str, Any]:
    """What the callbacks keep in a checkpoint of Lightning's."""
    state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    del state["optimizer_states"], state["loops"]
    return state


def restore_callbacks(trainer: Trainer, state: dict[str, Any]) -> None:
    call._call_callbacks_on_load_checkpoint(trainer, state)
    call._call_callbacks_load_state_dict(trainer, state)
