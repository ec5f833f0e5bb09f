"""The course of a run, new or resumed: from checking its data to its last step."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from mbaops.data.dataset import Dataset
from mbaops.errors import InputError, is_out_of_memory, print_message
from mbaops.evaluation.data_check import draw_samples
from mbaops.models import ModelConfig, Network, is_custom_name
from mbaops.models.config import attached_config
from mbaops.models.folder import assemble
from mbaops.models.registry import check_options
from mbaops.patching import patched
from mbaops.progress import plain_console
from mbaops.training import preparation
from mbaops.training.arguments import Objects
from mbaops.training.batches import Batches, Epochs, load_batches
from mbaops.training.checkpoints import Checkpoints
from mbaops.training.config import TrainConfig
from mbaops.training.fine_tuning import gentler_defaults
from mbaops.training.initial_model import borrowed_module, initial_model, model_to_fine_tune
from mbaops.training.logs import key_metric
from mbaops.training.module import TrainingModule
from mbaops.training.monitor import Monitor
from mbaops.training.processes import all_processes
from mbaops.training.run_folder import Progress, RunFolder
from mbaops.training.stopping import Stopped, StopSignals
from mbaops.training.trainer import (
    borrowed_device,
    borrowed_settings,
    build_trainer,
    loading_processes,
)


@dataclass(frozen=True)
class TrainingResult:
    """`best_score` is the mIoU, or a classifier's accuracy, of the model in `folder / "model"`.

    Where several processes train, `is_main` is true in the one that writes.
    """

    folder: Path
    steps: int
    best_step: int | None
    best_score: float
    is_main: bool


def carry_out(
    config: TrainConfig,
    objects: Objects,
    run: RunFolder,
    source: Network | None,
    given: Collection[str] | None,
    verbose: bool,
) -> TrainingResult:
    """`source` is the model to fine-tune, and `given` names the settings that the user chose.

    Both are None in a resumed run.
    """
    is_new = given is not None
    if not is_custom_name(config.model):
        check_options(config.model, config.model_options)
    with borrowed_settings(), ExitStack() as resources:
        trainer = build_trainer(config, objects.callbacks, objects.logger, run.path)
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

        def result() -> TrainingResult:
            best = progress.best_step, progress.best_score
            return TrainingResult(run.path, progress.step, *best, is_main)

        checkpoint, model = None if is_new else run.read_checkpoint(), None
        if checkpoint:
            model, progress = _restored(checkpoint, run, config, objects, is_main)
            metric = key_metric(model.config.task)
            if progress.is_over(config.steps, metric, config.patience):
                return result()
        else:
            source = source or model_to_fine_tune(config.init_from, objects.model)
            progress = Progress(
                awaits_validation=source is not None, has_transform=objects.transform is not None
            )

        start = next((each.config for each in (model, source) if each is not None), None)
        split = run.read_split() if checkpoint else None
        dataset = preparation.checked_data(
            config, objects, start, split, trainer, resources, verbose
        )
        if model is not None:
            preparation.require_same_labels(dataset, model.config)
        if start and start.num_outputs == 1:
            dataset = dataset.for_one_logit()
        if source is not None and given is not None:
            defaults = gentler_defaults(config, dataset, source.config)
            config = replace(config, **{k: v for k, v in defaults.items() if k not in given})
        before = attached_config(objects.model) if isinstance(objects.model, nn.Module) else None
        if model is None:
            model, dataset = initial_model(config, dataset, source, objects.model)
        if isinstance(objects.model, nn.Module):
            fine_tunes = source is not None
            resources.enter_context(
                borrowed_module(
                    objects.model, before, model, lambda: fine_tunes or progress.step > 0
                )
            )
            config = replace(config, model=model.config.architecture, options=model.config.options)
        batches = Batches(
            dataset, config, trainer.global_rank, trainer.world_size, transform=objects.transform
        )
        config = preparation.completed(config, batches.crops, model.config)
        module = preparation.training_module(model, config, dataset, progress, trainer)
        if objects.model is not None:
            resources.enter_context(patched(module.model))
        checkpoints = Checkpoints(run, trainer, module, checkpoint)
        is_untrained = checkpoint is None
        del source, start, checkpoint

        # Once the folder holds anything, it holds a checkpoint.
        stop.hold()
        if is_main:
            if is_new:
                resources.enter_context(run.locked())
                run.require_unused()
            run.write_settings(config, preparation.split_names(dataset))
            if is_untrained:
                checkpoints.write_first()
            draw_samples(batches.crops, run.path / "samples.jpg")
        if verbose:
            _announce(config, dataset, module)
        stop.raise_if_received()
        _fit(Monitor(checkpoints, dataset, stop, resources, verbose), batches)
        if verbose and progress.step < config.steps and not stop.received:
            has_stalled = progress.has_stalled(key_metric(dataset.task), config.patience)
            cause = f"{config.patience} validations brought no better score"
            print_message(
                "note", f"stopped early, as {cause if has_stalled else 'a callback asked'}"
            )
    return result()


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
    checkpoint: dict[str, Any], run: RunFolder, config: TrainConfig, objects: Objects, is_main: bool
) -> tuple[Network, Progress]:
    progress = Progress(**checkpoint["progress"])
    if progress.step > config.steps:
        raise InputError(f"{run.path} is already at step {progress.step}, past {config.steps}")
    if progress.has_transform != (objects.transform is not None):
        began = (
            "with a transform; pass it again" if progress.has_transform else "without a transform"
        )
        raise InputError(f"{run.path} began {began}")
    try:
        stored = ModelConfig.from_json(checkpoint["config"])
        model = assemble(stored, checkpoint["weights"], objects.model)
    except InputError as error:
        raise InputError(f"cannot resume from {run.checkpoint}: {error}") from error
    for note in run.repair_models(model, progress, is_main, "callbacks" in checkpoint):
        if is_main:
            print_message("note", note)
    return model, progress


def _announce(config: TrainConfig, dataset: Dataset, module: TrainingModule) -> None:
    for note in dataset.notes:
        print_message("note", note)
    console = plain_console(stderr=True)
    sizes = " and ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    parameters = sum(parameter.numel() for parameter in module.parameters())
    parts = f" x {config.accumulate}" if config.accumulate > 1 else ""
    console.print(f"{dataset.layout.kind}: {sizes} images, {len(dataset.scheme.names)} classes")
    console.print(
        f"{config.model}, {parameters:,} parameters: steps {module.progress.step + 1} to "
        f"{config.steps}, batch {config.batch}{parts}, lr {config.lr:g}"
        + ", BatchNorm's statistics frozen"
        * config.freeze_batchnorm
    )


def _fit(monitor: Monitor, batches: Batches) -> None:
    trainer, module, config = monitor.trainer, monitor.module, monitor.config
    trainer.callbacks.insert(0, monitor)  # type: ignore[attr-defined]
    trainer.fit_loop.max_epochs = -(-config.steps // module.steps_per_epoch)
    loaded = load_batches(
        batches,
        range(module.progress.step * config.accumulate, config.steps * config.accumulate),
        loading_processes(config, trainer),
        pin_memory=trainer.strategy.root_device.type == "cuda",
    )
    epochs = Epochs(loaded, module.steps_per_epoch * config.accumulate)
    with closing(loaded), all_processes(trainer, monitor.stop), borrowed_device(trainer):
        trainer.fit(module, epochs, monitor.validation)
        # A process that exits straight after a reduction can abort, and take the others with it.
        trainer.strategy.barrier()
