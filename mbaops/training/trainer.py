"""A Lightning Trainer for this machine, or for its place in a job of torchrun or SLURM."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cv2
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from mbaops.errors import InputError
from mbaops.training.config import TrainConfig
from mbaops.training.processes import job_shape

_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_MOST_WORKERS = 8


class _Trainer(Trainer):
    """Leaves signals alone. Lightning's handler starts a broadcast, which can deadlock."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def build_trainer(config: TrainConfig) -> Trainer:
    """Logging, validation and checkpoints are off: `Monitor` does them, exactly and for less."""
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
        return _Trainer(
            accelerator=accelerator,
            devices=devices,
            num_nodes=nodes,
            strategy="ddp" if devices * nodes > 1 else "auto",
            precision=_PRECISIONS[precision],
            plugins=cluster,
            benchmark=accelerator == "cuda" or None,
            max_epochs=1,
            use_distributed_sampler=False,
            barebones=True,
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


def adapt_norms(model: nn.Module, config: TrainConfig, trainer: Trainer) -> nn.Module:
    """Sets the backbone's BatchNorm momentum, and shares batch statistics among GPUs."""
    if config.backbone_bn_momentum is not None:
        for name, layer in model.named_modules():
            if name.startswith("backbone.") and isinstance(layer, nn.BatchNorm2d):
                layer.momentum = config.backbone_bn_momentum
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
