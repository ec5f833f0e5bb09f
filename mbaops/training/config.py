"""Every setting of a training run. Importing this loads no heavy library."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from mbaops.data.options import Augmentation, DataOptions, check_range, option
from mbaops.errors import InputError

LOSSES = ("cross_entropy", "dice", "focal", "ohem")


def weighted_loss(term: str) -> tuple[float, str]:
    """The factor and the name in a term such as `dice` or `2*dice`."""
    factor, star, name = (part.strip() for part in term.rpartition("*"))
    if name not in LOSSES:
        raise InputError(f"there is no loss {name!r}; choose from: {', '.join(LOSSES)}")
    with suppress(ValueError):
        if 0 < (value := float(factor) if star else 1.0) < math.inf:
            return value, name
    raise InputError(f"a loss's factor is a positive number, as in 2*dice; got {term!r}")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataOptions, Augmentation):
    """`settings.resolve` builds one from a model's defaults, a config file and overrides."""

    model: str = option("", "a name such as espnet_dbaspp or smp:Unet, or package.module:function")
    data: str = option("", "data set: a folder, an Ultralytics YAML or the CIFAR-100 archive")
    options: dict[str, Any] = field(default_factory=dict, metadata={"help": "options of the model"})
    backbone: str | None = option(None, "timm backbone, for the models that have one")
    pretrained: bool | str = option(True, "the backbone's weights: true, false or a local file")
    init_from: str | None = option(None, "model folder or hf://owner/name to fine-tune")
    multilabel: bool = option(False, "a sigmoid for each class, even if the masks do not overlap")

    steps: int = option(3000, "optimiser steps")
    epochs: int | None = option(None, "passes over the training images, in place of steps")
    batch: int = option(8, "images in a batch, over all devices")
    accumulate: int = option(1, "batches whose gradients are averaged in each step")
    patience: int | None = option(None, "stop after this many validations without a better score")
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = option("adamw", "optimiser")
    lr: float = option(1e-3, "peak learning rate")
    backbone_lr_scale: float = option(1.0, "the backbone's learning rate relative to lr")
    backbone_bn_momentum: float | None = option(None, "momentum of the backbone's BatchNorm")
    freeze_batchnorm: bool = option(False, "keep BatchNorm's statistics; its weights still train")
    momentum: float = option(0.9, "SGD's momentum, or Adam's first beta")
    weight_decay: float = option(1e-4, "weight decay")
    schedule: Literal["poly", "cosine", "step", "constant"] = option("poly", "decay of lr")
    horizon: int | None = option(None, "step at which the schedule ends (default: steps)")
    warmup: float = option(0.05, "share of the horizon over which lr rises")
    decay_epochs: int = option(40, "epochs between the drops of the step schedule")
    decay_factor: float = option(0.1, "factor of each such drop")
    loss: str = option("cross_entropy", f"{', '.join(LOSSES)}, or a sum such as focal+2*dice")
    label_smoothing: float = option(0.0, "share of each label that is spread over all classes")
    class_weights: Literal["auto", "log", "none"] | tuple[float, ...] = option(
        "auto", "log for 1/ln(1.1 + frequency), none, or a list; auto is log for segmentation"
    )
    cap_reset: Literal["never", "every_epoch", "powers_of_two"] = option(
        "powers_of_two", "epochs before which the CAP weights return to one"
    )
    ema: float = option(0.0, "score and save a moving average of the weights, of this decay")
    seed: int = option(0, "seed of the weights, the order of the images and the augmentation")

    accelerator: Literal["auto", "cpu", "cuda", "mps"] = option("auto", "kind of device")
    devices: int | None = option(None, "processes on each node (default: the launcher's, or 1)")
    nodes: int | None = option(None, "machines (default: the launcher's, or 1)")
    precision: Literal["auto", "32", "bf16", "fp16"] = option("auto", "auto is mixed on a GPU")
    sync_batchnorm: bool = option(True, "share BatchNorm's batch statistics among several GPUs")
    workers: int | None = option(None, "loading processes per device (default: none on the CPU)")
    val_every: int | None = option(None, "steps between validations (default: by their cost)")
    log_every: int = option(10, "steps between log entries")
    checkpoint_seconds: float = option(30.0, "time between checkpoints")

    def __post_init__(self) -> None:
        DataOptions.__post_init__(self)
        Augmentation.__post_init__(self)
        for name in ("steps", "epochs", "batch", "decay_epochs", "devices", "nodes", "val_every"):
            check_range(name, getattr(self, name), 1)
        for name in ("accumulate", "patience"):
            check_range(name, getattr(self, name), 1)
        for name in ("backbone_lr_scale", "weight_decay", "workers", "checkpoint_seconds"):
            check_range(name, getattr(self, name), 0)
        for name in ("backbone_bn_momentum", "warmup", "decay_factor", "label_smoothing"):
            check_range(name, getattr(self, name), 0, 1)
        check_range("lr", self.lr, 1e-12, 1e30)
        check_range("momentum", self.momentum, 0, 0.9999)
        check_range("ema", self.ema, 0, 0.999999)
        check_range("seed", self.seed, 0, 2**32 - 1)
        check_range("log_every", self.log_every, 1)
        check_range("horizon", self.horizon, 1 if self.epochs else self.steps)
        for weight in self.class_weights if isinstance(self.class_weights, tuple) else []:
            check_range("a class weight", weight, 0, 1e30)
        for term in self.loss_terms:
            weighted_loss(term)

    @property
    def images_per_step(self) -> int:
        return self.batch * self.accumulate

    @property
    def model_options(self) -> dict[str, Any]:
        return self.options | ({"backbone": self.backbone} if self.backbone else {})

    @property
    def loss_terms(self) -> list[str]:
        return [name.strip() for name in self.loss.split("+")]
