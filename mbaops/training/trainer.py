"""A Lightning Trainer for this machine, or for its place in a job of torchrun or SLURM."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from mbaops.errors import InputError
from mbaops.training.config import TrainConfig

_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_MOST_WORKERS = 8


def build_trainer(config: TrainConfig) -> Trainer:
    """Logging, validation and checkpoints are off: `Monitor` does them, exactly and for less."""
    devices, nodes = _launched_shape()
    devices, nodes = config.devices or devices, config.nodes or nodes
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
        return Trainer(
            accelerator=accelerator,
            devices=devices,
            num_nodes=nodes,
            strategy="ddp" if devices * nodes > 1 else "auto",
            precision=_PRECISIONS[precision],  # type: ignore[arg-type]
            plugins=[SLURMEnvironment(auto_requeue=False)] if _is_slurm_job() else None,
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
    if trainer.world_size > 1 and trainer.strategy.root_device.type == "cuda":
        # Lightning's own conversion drops the activation inside timm's BatchNormAct2d.
        from timm.layers import convert_sync_batchnorm

        return convert_sync_batchnorm(model)
    return model


@contextmanager
def lean_libraries() -> Iterator[None]:
    """Silences Lightning's advice, and keeps OpenCV's threads from contending with torch's."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels, threads = [logger.level for logger in loggers], cv2.getNumThreads()
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        cv2.setNumThreads(1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*does not have many workers")
            warnings.filterwarnings("ignore", category=FutureWarning, module="lightning|copyreg")
            yield
    finally:
        cv2.setNumThreads(threads)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _is_slurm_job() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ and SLURMEnvironment.detect()


def _launched_shape() -> tuple[int, int]:
    """Processes on each node, and nodes."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return devices, int(os.environ["WORLD_SIZE"]) // devices
    if _is_slurm_job():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return int(os.environ["SLURM_NTASKS"]) // nodes, nodes
    return 1, 1
