"""The Lightning callbacks and loggers of a run: the user's, and those that settings ask for."""

from collections.abc import Iterable
from typing import Any, TypeVar

from lightning.pytorch import callbacks as lightning
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from mbaops._compat import for_each
from mbaops.errors import InputError
from mbaops.training.config import TrainConfig

_Kind = TypeVar("_Kind")
# These take over the schedule or the loading of batches, which follow from a run's settings.
_REPLACED = {
    lightning.StochasticWeightAveraging: "WeightAveraging, or ema=0.999",
    lightning.GradientAccumulationScheduler: "accumulate=N",
    lightning.BatchSizeFinder: "batch=N",
    lightning.LearningRateFinder: "lr=X",
}


class MovingAverage(lightning.WeightAveraging):
    """An exponential average whose decay rises to `decay`, so that it forgets the first weights."""

    def __init__(self, decay: float) -> None:
        def update(averaged: Any, current: Any, count: Tensor) -> None:
            if not averaged[0].is_floating_point():
                # Averaging and rounding down would change a table of indices.
                for_each("copy_", averaged, current)
                return
            steps = int(count)
            get_ema_multi_avg_fn(min(decay, (1 + steps) / (10 + steps)))(averaged, current, count)

        super().__init__(multi_avg_fn=update)


def run_callbacks(given: object, config: TrainConfig) -> list[lightning.Callback]:
    """The user's own averaging takes the place of `config.ema`."""
    callbacks = _listed(given, lightning.Callback, "callbacks")
    for kind, remedy in _REPLACED.items():
        if any(isinstance(callback, kind) for callback in callbacks):
            raise InputError(f"{kind.__name__} cannot run in mbaops.train; use {remedy}")
    if config.ema and not any(isinstance(c, lightning.WeightAveraging) for c in callbacks):
        callbacks.append(MovingAverage(config.ema))
    return callbacks


def run_loggers(given: object) -> list[Logger]:
    """True and False ask for none, since a run always has its own logs."""
    return _listed(None if isinstance(given, bool) else given, Logger, "logger")  # type: ignore[type-abstract]


def _listed(given: object, kind: type[_Kind], name: str) -> list[_Kind]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    items: list[Any] = [] if given is None else list(given) if is_several else [given]  # type: ignore[call-overload]
    for item in items:
        if not isinstance(item, kind):
            raise InputError(
                f"{name} takes instances of lightning.pytorch's {kind.__name__}, "
                f"got {item!r:.80} of the module {type(item).__module__}"
            )
    return items
