"""`mbaops train`: starting a run, and resuming one."""

import math
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from mbaops.data import codes
from mbaops.data.cache import DecodedCache
from mbaops.data.dataset import Dataset, open_for_training
from mbaops.data.layouts.inventory import given_path
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import PATH_OPTIONS
from mbaops.data.samples import Reader, Sample
from mbaops.errors import InputError, is_out_of_memory, print_message
from mbaops.evaluation.data_check import draw_samples
from mbaops.models import ModelConfig, config_of, load
from mbaops.models.folder import assemble
from mbaops.models.registry import check_options, model_task
from mbaops.progress import plain_console
from mbaops.training.batches import Batches, load_batches, steps_per_epoch
from mbaops.training.config import TrainConfig
from mbaops.training.fine_tuning import gentler_defaults
from mbaops.training.initial_model import initial_model
from mbaops.training.losses import Loss
from mbaops.training.module import TrainingModule
from mbaops.training.monitor import Monitor
from mbaops.training.processes import all_processes
from mbaops.training.run_folder import Progress, RunFolder
from mbaops.training.settings import given_settings, resolve, stored_config, typed
from mbaops.training.stopping import Stopped, StopSignals
from mbaops.training.trainer import (
    adapt_norms,
    borrowed_device,
    borrowed_settings,
    build_trainer,
    loading_processes,
)

_RESUMABLE_SETTINGS = (
    *("steps", "horizon", "data", *PATH_OPTIONS, "accelerator", "devices", "nodes", "precision"),
    *("sync_batchnorm", "workers", "val_every", "log_every", "checkpoint_seconds"),
)
_MOST_VALIDATIONS = 20
# Scoring a pixel costs about a third of training on it, so validation takes under a tenth.
_TRAINED_PER_SCORED_PIXEL = 6


@dataclass(frozen=True)
class TrainingResult:
    """`best_score` is the mIoU, or a classifier's accuracy, of the model in `folder / "model"`.

    It is known only in the process that `is_main`.
    """

    folder: Path
    steps: int
    best_step: int | None
    best_score: float
    is_main: bool


def train(
    config: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **overrides: Any,
) -> TrainingResult:
    """Trains a model into the new folder `out`.

    The keywords are the fields of `TrainConfig`. They take precedence over `config`,
    a YAML file or the name of a recipe, which takes precedence over the model's defaults.
    """
    settings = given_settings(config, overrides)
    configured_out = settings.pop("out", None)
    if not (out := out or configured_out):
        raise InputError("training needs --out, a new folder for the run")
    run = RunFolder(Path(out).expanduser())
    source = load(settings["init_from"]) if settings.get("init_from") else None
    if source is not None:
        settings = _inheriting(settings, config_of(source))
    return _run(resolve(settings), run, source, settings.keys(), verbose)


def resume(
    folder: str | os.PathLike[str], *, verbose: bool = True, **overrides: Any
) -> TrainingResult:
    """Continues a run from its checkpoint, to the weights that it would have reached unbroken.

    `overrides` may lengthen it, say where its data has moved, or change its hardware and logging.
    The run's other settings may be repeated, but not changed.
    """
    run = RunFolder(Path(folder).expanduser())
    if not run.config.is_file():
        raise InputError(f"{run.path} is not a run: it has no {run.config.name}")
    saved = stored_config(run.config, {})
    config = _with_absolute_paths(stored_config(run.config, overrides))
    for name in typed(overrides):
        if name not in _RESUMABLE_SETTINGS and getattr(config, name) != getattr(saved, name):
            remedy = f"to change that, start a new one with --init-from {run.last}"
            if name == "epochs":
                remedy = f"they came to {saved.steps} steps, and --steps lengthens it"
            raise InputError(f"a resumed run keeps its {name}; {remedy}")
    return _run(config, run, None, None, verbose)


def _inheriting(settings: dict[str, Any], source: ModelConfig) -> dict[str, Any]:
    """The settings, completed by those that the model to fine-tune was made with."""
    if (settings.get("model") or source.architecture) != source.architecture:
        raise InputError(
            f"{settings['init_from']} is {source.architecture}, not {settings['model']}"
        )
    inherited: dict[str, Any] = {"multilabel": source.task == "multilabel"}
    if source.task == "classification" and source.preprocessing.size:
        inherited["crop"] = max(source.preprocessing.size)
    return inherited | settings | {"model": source.architecture}


def _run(
    config: TrainConfig,
    run: RunFolder,
    source: nn.Module | None,
    given: Collection[str] | None,
    verbose: bool,
) -> TrainingResult:
    """`given` names the settings that the user chose for a new run. It is None in a resumed one."""
    is_new = given is not None
    check_options(config.model, config.model_options)
    with borrowed_settings(), ExitStack() as resources:
        trainer = build_trainer(config)
        is_main = trainer.is_global_zero
        verbose &= is_main
        if is_main and is_new:
            run.require_unused()
        resources.enter_context(_explaining_the_end(run, is_main))
        stop = resources.enter_context(StopSignals())
        if is_main and not is_new:
            resources.enter_context(run.locked())
            run.remove_drafts()
        if not is_main:
            warnings.filterwarnings("ignore", message="in fine-tuning")

        checkpoint = None if is_new else run.read_checkpoint()
        model, progress = None, Progress(awaits_validation=bool(config.init_from))
        if checkpoint:
            model, progress = _restored(checkpoint, run, config, is_main)
        elif source is None and config.init_from:
            source = load(config.init_from)

        if progress.step < config.steps or progress.awaits_validation:
            start = source if model is None else model
            split = run.read_split() if checkpoint else None
            dataset = _dataset(config, start, split, trainer, resources, verbose)
            config = _completed(config, dataset)
            if source is not None and given is not None:
                defaults = gentler_defaults(config, dataset.scheme, config_of(source))
                config = replace(config, **{k: v for k, v in defaults.items() if k not in given})
            if model is None:
                model = initial_model(config, dataset, source)
            else:
                _require_same_labels(dataset, config_of(model))
            dataset = replace(dataset, preprocessing=config_of(model).preprocessing)
            module = _module(model, config, dataset, progress, checkpoint, trainer)
            is_untrained = checkpoint is None
            del source, start, checkpoint

            # Once the folder holds anything, it holds a checkpoint.
            stop.hold()
            if is_main:
                if is_new:
                    resources.enter_context(run.locked())
                    run.require_unused()
                run.write_settings(config, _split_names(dataset))
                if is_untrained:
                    run.write_checkpoint(module.checkpoint(is_untrained))
                draw_samples(dataset, config, run.path / "samples.jpg")
            if verbose:
                _announce(config, dataset, module)
            stop.raise_if_received()
            module.callbacks.append(Monitor(module, dataset, run, stop, resources, verbose))
            _fit(trainer, module, dataset, stop)
    return TrainingResult(run.path, progress.step, progress.best_step, progress.best_score, is_main)


@contextmanager
def _explaining_the_end(run: RunFolder, is_main: bool) -> Iterator[None]:
    """Says how to go on after a signal, a failed write or a lack of memory."""
    advice = f"`mbaops train --resume {run.path}` continues from the last checkpoint"
    try:
        yield
    except OSError as error:
        if not run.config.is_file():
            raise
        raise InputError(f"training stopped: {error}. Once that is put right, {advice}") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"the device ran out of memory; start again with a lower --batch or --crop. {error}"
        ) from error
    except Stopped:
        with suppress(BrokenPipeError):
            if is_main:
                print_message("stopped", advice if run.config.is_file() else "nothing was written")
        raise


def _restored(
    checkpoint: dict[str, Any], run: RunFolder, config: TrainConfig, is_main: bool
) -> tuple[nn.Module, Progress]:
    progress = Progress(**checkpoint["progress"])
    if progress.step > config.steps:
        raise InputError(f"{run.path} is already at step {progress.step}, past {config.steps}")
    try:
        model = assemble(ModelConfig.from_json(checkpoint["config"]), checkpoint["weights"])
    except InputError as error:
        raise InputError(f"cannot resume from {run.checkpoint}: {error}") from error
    for note in run.repair_models(model, progress, is_main):
        if is_main:
            print_message("note", note)
    return model, progress


def _dataset(
    config: TrainConfig,
    start: nn.Module | None,
    split: dict[str, list[str]] | None,
    trainer: Trainer,
    resources: ExitStack,
    verbose: bool,
) -> Dataset:
    """Without loading processes, what the check decodes is kept for the steps to come."""
    read: Reader = Sample.read
    if not loading_processes(config, trainer):
        read = resources.enter_context(closing(DecodedCache())).read
    dataset = open_for_training(
        config.data,
        config,
        multilabel=config.multilabel,
        classifies=model_task(config.model) == "classification",
        start=None if start is None else config_of(start),
        split=split,
        read=read,
        progress=verbose,
    )
    dataset.require_usable()
    if "train" not in dataset.splits:
        raise InputError(f"{dataset.layout.root} has no train split")
    return dataset


def _completed(config: TrainConfig, dataset: Dataset) -> TrainConfig:
    """The config as it is saved: with absolute paths, and with what depends on the data."""
    images = len(dataset.splits["train"])
    steps = config.epochs * steps_per_epoch(images, config.batch) if config.epochs else config.steps
    pixels_per_step = config.batch * math.prod(dataset.crop_size(config.crop))
    scored_pixels = dataset.pixels("val")
    if dataset.task == "classification":
        scored_pixels = len(dataset.splits["val"]) * pixels_per_step // config.batch
    affordable = math.ceil(_TRAINED_PER_SCORED_PIXEL * scored_pixels / pixels_per_step)
    val_every = config.val_every or max(affordable, steps // _MOST_VALIDATIONS, config.log_every)
    return replace(_with_absolute_paths(config), steps=steps, epochs=None, val_every=val_every)


def _with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """Links in the data's paths stay, since its images are named by the way to them."""
    paths: dict[str, Any] = {
        name: str(given_path(value))
        for name in ("data", *PATH_OPTIONS)
        if (value := getattr(config, name))
    }
    for name in ("init_from", "pretrained"):
        if isinstance(value := getattr(config, name), str) and given_path(value).exists():
            paths[name] = str(given_path(value).resolve())
    return replace(config, **paths)


def _require_same_labels(dataset: Dataset, model: ModelConfig) -> None:
    for text, index in model.data_record["codes"].items():
        if index not in (IGNORED, dataset.scheme.classes.get(codes.from_text(text), index)):
            raise InputError(
                f"{dataset.layout.root}: the label {text} had another class when the run began"
            )


def _module(
    model: nn.Module,
    config: TrainConfig,
    dataset: Dataset,
    progress: Progress,
    checkpoint: dict[str, Any] | None,
    trainer: Trainer,
) -> TrainingModule:
    weights = _class_weights(config, dataset)
    if weights is not None:
        # No label is a void output, so its weight is never used.
        weights = nn.functional.pad(weights, (0, config_of(model).num_outputs - len(weights)))
    loss = Loss(config.loss_terms, weights)
    epoch_length = steps_per_epoch(len(dataset.splits["train"]), config.batch)
    model = adapt_norms(model, config, trainer)
    return TrainingModule(model, loss, config, epoch_length, progress, checkpoint)


def _class_weights(config: TrainConfig, dataset: Dataset) -> Tensor | None:
    weights, classes = config.class_weights, len(dataset.scheme.names)
    if isinstance(weights, tuple):
        if len(weights) != classes:
            raise InputError(f"{len(weights)} class weights for {classes} classes")
        return torch.tensor(weights, dtype=torch.float32)
    if weights == "log" or (weights == "auto" and dataset.task == "segmentation"):
        return torch.from_numpy(1 / np.log(1.1 + dataset.class_shares("train"))).float()
    return None


def _split_names(dataset: Dataset) -> dict[str, list[str]]:
    return {split: [s.name for s in samples] for split, samples in dataset.splits.items()}


def _announce(config: TrainConfig, dataset: Dataset, module: TrainingModule) -> None:
    for note in dataset.notes:
        print_message("note", note)
    console = plain_console(stderr=True)
    sizes = " and ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    parameters = sum(parameter.numel() for parameter in module.parameters())
    console.print(f"{dataset.layout.kind}: {sizes} images, {len(dataset.scheme.names)} classes")
    console.print(
        f"{config.model}, {parameters:,} parameters: steps {module.progress.step + 1} to "
        f"{config.steps}, batch {config.batch}, lr {config.lr:g}"
        + ", BatchNorm's statistics frozen"
        * config.freeze_batchnorm
    )


def _fit(trainer: Trainer, module: TrainingModule, dataset: Dataset, stop: StopSignals) -> None:
    config = module.config
    batches = load_batches(
        Batches(dataset, config, trainer.global_rank, trainer.world_size),
        range(module.progress.step, config.steps),
        loading_processes(config, trainer),
        pin_memory=trainer.strategy.root_device.type == "cuda",
    )
    with closing(batches), all_processes(trainer, stop), borrowed_device(trainer):
        trainer.fit(module, batches)
        # A process that exits straight after a reduction can abort, and take the others with it.
        trainer.strategy.barrier()
