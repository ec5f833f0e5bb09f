"""The optimiser, and a learning rate that is a function of the step alone."""

import math
from typing import Any

import torch
from torch import nn

from mbaops.models import Network
from mbaops.training.config import TrainConfig
from mbaops.training.muon import Muon

_POLY_POWER = 0.9


def build_optimizer(model: Network, config: TrainConfig) -> torch.optim.Optimizer:
    """Each parameter group has a `scale` by which its learning rate differs from the schedule's."""
    head: list[nn.Parameter] = []
    backbone: list[nn.Parameter] = []
    trunk = model.backbone_module()
    in_trunk = set() if trunk is None else set(trunk.parameters())
    for parameter in model.parameters():
        (backbone if parameter in in_trunk else head).append(parameter)
    groups = [{"params": head, "scale": 1.0}]
    if backbone:
        groups.append({"params": backbone, "scale": config.backbone_lr_scale})
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, foreach=True, **shared)
    kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "muon": Muon}[config.optimizer]
    return kind(groups, betas=(config.momentum, 0.999), fused=True, **shared)


def learning_rate(config: TrainConfig, step: int, steps_per_epoch: int) -> float:
    """The rate of the step that follows `step` finished ones."""
    horizon = config.horizon or config.steps
    progress = min(step / horizon, 1)
    decay = {
        "poly": (1 - progress) ** _POLY_POWER,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": config.decay_factor ** (step // (steps_per_epoch * config.decay_epochs)),
        "constant": 1,
    }[config.schedule]
    return config.lr * decay * min(1, (step + 1) / max(1, config.warmup * horizon))
