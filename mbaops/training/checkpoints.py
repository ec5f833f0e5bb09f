"""Writing the state of a run between two steps, and putting it back into Lightning."""

import io
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.models import config_of, save
from mbaops.training.loop import callback_state, restore_callbacks
from mbaops.training.module import TrainingModule
from mbaops.training.run_folder import RunFolder

# A large model is saved less often, so that saving takes at most a twentieth of the time.
_TRAINING_PER_SAVING = 20


class Checkpoints:
    """`stored` is the checkpoint to resume from. Only the first process writes."""

    def __init__(
        self,
        run: RunFolder,
        trainer: Trainer,
        module: TrainingModule,
        stored: dict[str, Any] | None,
    ) -> None:
        self.run, self.trainer, self.module = run, trainer, module
        self._stored, self._has_callbacks = stored, bool(trainer.callbacks)  # type: ignore[attr-defined]
        self._next = time.monotonic() + module.config.checkpoint_seconds

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def write_first(self) -> None:
        """The checkpoint of a run that Lightning has yet to start."""
        self._write(self.module.configure_optimizers(), precision={})

    def write(self, with_last: bool = True) -> None:
        """The checkpoint comes last: a run killed before it repeats the steps that it lost."""
        trainer, started = self.trainer, time.monotonic()
        if not trainer.is_global_zero:
            return
        state = callback_state(trainer) if self._has_callbacks else {}
        if with_last:
            # A callback that averages the weights keeps the trained ones under this key.
            averaged = state["state_dict"] if "current_model_state" in state else None
            with _holding(self.module, averaged):
                save(self.module.model, self.run.last)
        callbacks = {"callbacks": _packed(state)} if state else {}
        precision = trainer.precision_plugin.state_dict()
        self._write(trainer.optimizers[0], precision=precision, **callbacks)
        now, pause = time.monotonic(), self.module.config.checkpoint_seconds
        self._next = now + (pause and max(pause, _TRAINING_PER_SAVING * (now - started)))

    def restore_callbacks(self) -> None:
        packed = (self._stored or {}).get("callbacks")
        if packed is None:
            return
        try:
            state = torch.load(io.BytesIO(packed.numpy().tobytes()), "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"a callback kept more than tensors and plain values in {self.run.checkpoint}. If "
                f"you trust that file, allow their types with torch.serialization: {error}"
            ) from error
        restore_callbacks(self.trainer, state)

    def restore_optimizer(self) -> None:
        stored, self._stored = self._stored, None
        if stored:
            optimizer = self.trainer.optimizers[0]
            optimizer.load_state_dict(stored["optimizer"])
            # The fused optimisers take a weight and its state to have the same strides.
            for weight, state in optimizer.state.items():
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.dim() and value.shape == weight.shape:
                        state[name] = torch.empty_like(weight).copy_(value)
            if stored["precision"]:
                self.trainer.precision_plugin.load_state_dict(stored["precision"])

    def _write(self, optimizer: torch.optim.Optimizer, **more: Any) -> None:
        model = self.module.model
        self.run.write_checkpoint(
            {
                "config": config_of(model).to_json(),
                "weights": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "progress": vars(self.module.progress),
                **more,
            }
        )


def _packed(state: dict[str, Any]) -> Tensor:
    """As bytes, so that the rest of a checkpoint can be read whatever a callback has put in."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


@contextmanager
def _holding(module: nn.Module, weights: dict[str, Tensor] | None) -> Iterator[None]:
    if weights is None:
        yield
        return
    own = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    module.load_state_dict(weights)
    try:
        yield
    finally:
        module.load_state_dict(own)
