"""A Lightning Trainer for this machine, or for its place in a job of torchrun or SLURM."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from mbaops.errors import InputError
from mbaops.models import Adapter, Network
from mbaops.training.callbacks import run_callbacks, run_loggers
from mbaops.training.config import TrainConfig
from mbaops.training.loop import QuietTrainer, allow_unused_parameters
from mbaops.training.processes import job_shape

_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_MOST_WORKERS = 8


def build_trainer(
    config: TrainConfig, callbacks: object = None, logger: object = None, folder: Path | None = None
) -> Trainer:
    """It has the user's callbacks and loggers, and none of Lightning's default ones."""
    chosen, loggers = run_callbacks(callbacks, config), run_loggers(logger)
    devices, nodes, cluster = job_shape(config)
    if config.batch % (devices * nodes):
        raise InputError(
            f"a batch of {config.batch} cannot be shared equally by {devices * nodes} processes"
        )
    accelerator = config.accelerator
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    precision = config.precision
    if precision == "auto":
        precision = "32"
        if accelerator == "cuda" and torch.cuda.is_available():
            precision = "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
    try:
        return QuietTrainer(
            accelerator=accelerator,
            devices=devices,
            num_nodes=nodes,
            strategy="ddp" if devices * nodes > 1 else "auto",
            precision=_PRECISIONS[precision],
            plugins=cluster,
            benchmark=accelerator == "cuda" or None,
            accumulate_grad_batches=config.accumulate,
            use_distributed_sampler=False,
            callbacks=chosen,
            logger=loggers,
            default_root_dir=folder,
            log_every_n_steps=config.log_every,
            # With this, EarlyStopping and ModelCheckpoint act at each validation.
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in chosen),
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in chosen),
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )
    except (MisconfigurationException, ValueError) as error:
        raise InputError(f"cannot train on {devices} {accelerator} device(s): {error}") from error


def loading_processes(config: TrainConfig, trainer: Trainer) -> int:
    """On the CPU the model has every core, and loading is quickest in between its steps."""
    if config.workers is not None:
        return config.workers
    if trainer.strategy.root_device.type == "cpu":
        return 0
    return min(_MOST_WORKERS, (os.cpu_count() or 1) // trainer.num_devices)


def adapt_to_devices(model: Network, config: TrainConfig, trainer: Trainer) -> Network:
    """Sets the backbone's BatchNorm momentum, and has several devices share what they must."""
    backbone = model.backbone_module()
    if config.backbone_bn_momentum is not None and backbone is not None:
        for layer in backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = config.backbone_bn_momentum
    if trainer.world_size > 1 and (isinstance(model, Adapter) or model.config.is_custom):
        allow_unused_parameters(trainer)
    on_gpus = trainer.world_size > 1 and trainer.strategy.root_device.type == "cuda"
    if on_gpus and config.sync_batchnorm and not config.freeze_batchnorm:
        # Lightning's own conversion drops the activation inside timm's BatchNormAct2d.
        from timm.layers import convert_sync_batchnorm

        return convert_sync_batchnorm(model)
    return model


@contextmanager
def borrowed_settings() -> Iterator[None]:
    """Puts back the settings of the process that training and Lightning change.

    Meanwhile Lightning gives no advice, and OpenCV's threads do not contend with torch's.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(cudnn_benchmark(torch.backends.cudnn.benchmark))
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)
        for part in ("pytorch", "fabric"):
            logger = logging.getLogger(f"lightning.{part}")
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=".* in eval mode at the start of training")
        warnings.filterwarnings("ignore", message="The number of training batches")
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning|copyreg")
        yield


@contextmanager
def borrowed_device(trainer: Trainer) -> Iterator[None]:
    """Puts back a GPU's random state, and which GPU is the current one."""
    device = trainer.strategy.root_device
    with ExitStack() as undo:
        if device.type == "cuda" and trainer.world_size == 1:
            undo.enter_context(torch.cuda.device(device))
        if device.type != "cpu":
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


@contextmanager
def cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Sets whether cuDNN times its algorithms for each new shape, and no other flag."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
