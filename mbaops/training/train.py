"""`mbaops train`: starting a run, and resuming one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mbaops.data.options import PATH_OPTIONS
from mbaops.errors import InputError
from mbaops.models import ModelConfig, is_custom_name
from mbaops.training.arguments import DATASETS, TrainArguments, take_objects, takes_fields_of
from mbaops.training.initial_model import model_to_fine_tune
from mbaops.training.preparation import with_absolute_paths
from mbaops.training.run import TrainingResult, carry_out
from mbaops.training.run_folder import RunFolder
from mbaops.training.settings import given_settings, resolve, stored_config, typed

__all__ = ["TrainingResult", "resume", "train"]

_RESUMABLE_SETTINGS = (
    *("steps", "horizon", "patience", "data", *PATH_OPTIONS, "accelerator", "devices", "nodes"),
    *("precision", "sync_batchnorm", "workers", "val_every", "log_every", "checkpoint_seconds"),
)


@takes_fields_of(TrainArguments)
def train(
    config: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **arguments: Any,
) -> TrainingResult:
    """Trains a model into the new folder `out`.

    Keywords take precedence over `config`, which takes precedence over the defaults. Those below
    are the general ones; each model changes a few (docs/training.md).
    """
    objects, overrides = take_objects(arguments)
    settings = given_settings(config, overrides)
    configured_out = settings.pop("out", None)
    if not (out := out or configured_out):
        raise InputError("training needs --out, a new folder for the run")
    run = RunFolder(Path(out).expanduser())
    if objects.model is None and is_custom_name(settings.get("model", "")):
        objects = replace(objects, model=settings["model"])
    if isinstance(objects.model, nn.Module) and {"options", "backbone"} & overrides.keys():
        raise InputError("options and backbone say how to build a model, and this one is built")

    source = model_to_fine_tune(settings.get("init_from"), objects.model)
    if objects.model is not None:
        settings["model"] = objects.model_name
    elif source is not None:
        name = settings["model"] = settings.get("model") or source.config.architecture
        if name.lower() != source.config.architecture.lower():
            raise InputError(f"{settings['init_from']} is {source.config.architecture}, not {name}")
    if source is not None:
        settings = _inherited(source.config) | settings
    resolved = resolve(settings, source is not None, objects.transform is not None)
    return carry_out(resolved, objects, run, source, settings.keys(), verbose)


def resume(
    folder: str | os.PathLike[str], *, verbose: bool = True, **arguments: Any
) -> TrainingResult:
    """Continues a run from its checkpoint, to the weights that it would have reached unbroken.

    It takes the keywords of `train`. They may lengthen the run, say where its data has moved, or
    change its hardware and logging. Its other settings may be repeated, but not changed. A model of
    your own, Datasets, a transform, callbacks and loggers are not stored, so pass them again.
    """
    run = RunFolder(Path(folder).expanduser())
    if not run.config.is_file():
        raise InputError(f"{run.path} is not a run: it has no {run.config.name}")
    objects, overrides = take_objects(arguments)
    saved = stored_config(run.config, {})
    config = with_absolute_paths(stored_config(run.config, overrides))
    for name in typed(overrides):
        if name not in _RESUMABLE_SETTINGS and getattr(config, name) != getattr(saved, name):
            remedy = f"to change that, start a new one with --init-from {run.last}"
            if name == "epochs":
                remedy = f"they came to {saved.steps} steps, and --steps lengthens it"
            raise InputError(f"a resumed run keeps its {name}; {remedy}")
    if saved.data == DATASETS and objects.data is None:
        raise InputError(f"{run.path} began on torch Datasets; pass them to resume as data=")
    return carry_out(config, objects, run, None, None, verbose)


def _inherited(source: ModelConfig) -> dict[str, Any]:
    """The settings that the model to fine-tune was made with."""
    inherited: dict[str, Any] = {"multilabel": source.task == "multilabel"}
    if source.task == "classification" and source.preprocessing.size:
        inherited["crop"] = max(source.preprocessing.size)
    return inherited
