"""`mbaops train`: starting a run, and resuming one."""

import math
import os
import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mbaops.data.cache import DecodedCache
from mbaops.data.dataset import Dataset, open_for_training
from mbaops.data.samples import Reader, Sample
from mbaops.errors import InputError, is_out_of_memory, print_message
from mbaops.evaluation.data_check import draw_samples
from mbaops.models import ModelConfig, config_of, load
from mbaops.models.folder import assemble
from mbaops.models.registry import check_options
from mbaops.progress import plain_console
from mbaops.training.batches import Batches, steps_per_epoch
from mbaops.training.config import TrainConfig
from mbaops.training.initial_model import initial_model
from mbaops.training.losses import Loss
from mbaops.training.module import TrainingModule
from mbaops.training.monitor import Monitor
from mbaops.training.run_folder import Progress, RunFolder
from mbaops.training.settings import given_settings, resolve, typed
from mbaops.training.trainer import adapt_norms, build_trainer, lean_libraries, loading_processes

_RESUMABLE_SETTINGS = (
    *("steps", "horizon", "data", "class_file", "accelerator", "devices", "nodes", "precision"),
    *("workers", "val_every", "log_every", "checkpoint_seconds"),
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
        architecture = config_of(source).architecture
        settings["model"] = settings.get("model") or architecture
        if settings["model"] != architecture:
            raise InputError(f"{settings['init_from']} is {architecture}, not {settings['model']}")
    return _run(resolve(settings), run, source, is_new=True, verbose=verbose)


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
    saved = resolve(given_settings(run.config, {}))
    config = _with_absolute_paths(resolve(given_settings(run.config, overrides)))
    for name in typed(overrides):
        if name not in _RESUMABLE_SETTINGS and getattr(config, name) != getattr(saved, name):
            remedy = f"to change that, start a new one with --init-from {run.last}"
            if name == "epochs":
                remedy = f"they came to {saved.steps} steps, and --steps lengthens it"
            raise InputError(f"a resumed run keeps its {name}; {remedy}")
    return _run(config, run, None, is_new=False, verbose=verbose)


def _run(
    config: TrainConfig, run: RunFolder, source: nn.Module | None, is_new: bool, verbose: bool
) -> TrainingResult:
    check_options(config.model, config.model_options)
    with lean_libraries(), ExitStack() as resources:
        trainer = build_trainer(config)
        is_main = trainer.is_global_zero
        verbose &= is_main
        if is_main and is_new:
            run.require_unused()
        elif is_main:
            resources.enter_context(run.locked())
            run.remove_drafts()
        checkpoint = None if is_new else run.read_checkpoint()
        progress = Progress(**checkpoint["progress"]) if checkpoint else Progress()
        if progress.step > config.steps:
            raise InputError(f"{run.path} is already at step {progress.step}, past {config.steps}")

        if progress.step < config.steps:
            dataset = _dataset(config, trainer, resources, verbose)
            config = _completed(config, dataset)
            module = _module(config, dataset, run, source, checkpoint, trainer)
            del source, checkpoint
            if is_main:
                if is_new:
                    resources.enter_context(run.locked())
                    run.require_unused()
                run.write_settings(config, _split_names(dataset))
                draw_samples(dataset, config, run.path / "samples.jpg")
            if verbose:
                _announce(config, dataset, module)
            module.callbacks.append(Monitor(module, dataset, run, resources, verbose))
            _fit(trainer, module, dataset, run)
            progress = module.progress
    return TrainingResult(run.path, progress.step, progress.best_step, progress.best_score, is_main)


def _dataset(config: TrainConfig, trainer: Trainer, resources: ExitStack, verbose: bool) -> Dataset:
    """Without loading processes, what the check decodes is kept for the steps to come."""
    read: Reader = Sample.read
    if not loading_processes(config, trainer):
        read = resources.enter_context(closing(DecodedCache())).read
    dataset = open_for_training(
        config.data, config, multilabel=config.multilabel, read=read, progress=verbose
    )
    dataset.require_usable()
    if "train" not in dataset.splits:
        raise InputError(f"{config.data} has no train split")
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
    paths: dict[str, Any] = {
        name: str(Path(value).expanduser().resolve())
        for name in ("data", "class_file", "init_from", "pretrained")
        if isinstance(value := getattr(config, name), str) and Path(value).expanduser().exists()
    }
    return replace(config, **paths)


def _module(
    config: TrainConfig,
    dataset: Dataset,
    run: RunFolder,
    source: nn.Module | None,
    checkpoint: dict[str, Any] | None,
    trainer: Trainer,
) -> TrainingModule:
    if checkpoint:
        model = assemble(ModelConfig.from_json(checkpoint["config"]), checkpoint["weights"])
        run.require_same_split(_split_names(dataset))
        if config_of(model).metadata["data"]["codes"] != dataset.record()["codes"]:
            raise InputError(f"the classes of {config.data} have changed since the run began")
    else:
        if source is None and config.init_from:
            source = load(config.init_from)
        model = initial_model(config, dataset, source, dataset.notes)
    loss = Loss(config.loss_terms, _class_weights(config, dataset))
    epoch_length = steps_per_epoch(len(dataset.splits["train"]), config.batch)
    model = adapt_norms(model, config, trainer)
    return TrainingModule(model, loss, config, epoch_length, checkpoint)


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
    )


def _fit(trainer: Trainer, module: TrainingModule, dataset: Dataset, run: RunFolder) -> None:
    config = module.config
    loader = DataLoader(
        Batches(dataset, config, trainer.global_rank, trainer.world_size),
        batch_size=None,
        sampler=range(module.progress.step, config.steps),
        num_workers=loading_processes(config, trainer),
        pin_memory=trainer.strategy.root_device.type == "cuda",
    )
    advice = f"`mbaops train --resume {run.path}` continues from the last checkpoint"
    try:
        trainer.fit(module, loader)
        # A process that exits straight after a reduction can abort, and take the others with it.
        trainer.strategy.barrier()
    except OSError as error:
        raise InputError(f"training stopped: {error}. Once that is put right, {advice}") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError("the device ran out of memory; lower --batch or --crop") from error
    except SystemExit as stop:
        # Lightning turns Ctrl-C and SIGTERM into exits, and the latter into a successful one.
        if trainer.is_global_zero:
            plain_console(stderr=True).print(f"stopped; {advice}")
        cause = signal.SIGTERM if isinstance(stop, SIGTERMException) else signal.SIGINT
        raise SystemExit(128 + cause) from None
