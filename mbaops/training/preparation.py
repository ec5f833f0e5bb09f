"""What a run works out before its first step: its data, the settings left open, and its loss."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from mbaops.data import codes
from mbaops.data.cache import DecodedCache
from mbaops.data.crops import Crops
from mbaops.data.dataset import Dataset, open_for_training
from mbaops.data.layouts.inventory import given_path
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import PATH_OPTIONS
from mbaops.data.samples import Reader, Sample
from mbaops.errors import InputError
from mbaops.models import ModelConfig, Network
from mbaops.models.registry import model_task
from mbaops.training.arguments import DATASETS, Objects
from mbaops.training.batches import steps_per_epoch
from mbaops.training.config import TrainConfig
from mbaops.training.losses import Loss
from mbaops.training.module import TrainingModule
from mbaops.training.run_folder import Progress
from mbaops.training.trainer import adapt_to_devices, loading_processes

_MOST_VALIDATIONS = 20
# Scoring a pixel costs about a third of training on it, so validation takes under a tenth.
_TRAINED_PER_SCORED_PIXEL = 6


def checked_data(
    config: TrainConfig,
    objects: Objects,
    start: ModelConfig | None,
    split: dict[str, list[str]] | None,
    trainer: Trainer,
    resources: ExitStack,
    verbose: bool,
) -> Dataset:
    """Without loading processes, what the check decodes from files is kept for the steps."""
    if config.data == DATASETS and objects.data is None:
        raise InputError("this config is of a run on torch Datasets; pass them again as data=")
    read: Reader = Sample.read
    if objects.data is None and not loading_processes(config, trainer):
        read = resources.enter_context(closing(DecodedCache())).read
    dataset = open_for_training(
        objects.data or config.data,
        config,
        multilabel=config.multilabel,
        classifies=model_task(config.model) == "classification",
        start=start,
        split=split,
        read=read,
        progress=verbose,
    )
    dataset.require_usable()
    if "train" not in dataset.splits:
        raise InputError(f"{dataset.layout.root} has no train split")
    if objects.data and objects.data.statistics is not None and start is None:
        preprocessing = objects.data.keeping_normalization(dataset.preprocessing)
        dataset = replace(dataset, preprocessing=preprocessing, awaits_backbone=False)
    return dataset


def completed(config: TrainConfig, crops: Crops, model: ModelConfig) -> TrainConfig:
    """The config as it is saved: with absolute paths, and with what depends on the data."""
    dataset = crops.dataset
    steps = config.steps
    if config.epochs:
        steps = config.epochs * steps_per_epoch(len(crops.samples), config)
    pixels_per_step = config.images_per_step * math.prod(crops.size)
    scored_pixels = dataset.pixels("val")
    if size := model.preprocessing.size:
        scored_pixels = len(dataset.splits["val"]) * math.prod(size)
    affordable = math.ceil(_TRAINED_PER_SCORED_PIXEL * scored_pixels / pixels_per_step)
    val_every = config.val_every or max(affordable, steps // _MOST_VALIDATIONS, config.log_every)
    return replace(with_absolute_paths(config), steps=steps, epochs=None, val_every=val_every)


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """Links in the data's paths stay, since its images are named by the way to them."""
    paths: dict[str, Any] = {
        name: str(given_path(value))
        for name in ("data", *PATH_OPTIONS)
        if (value := getattr(config, name)) and value != DATASETS
    }
    for name in ("init_from", "pretrained"):
        if isinstance(value := getattr(config, name), str) and given_path(value).exists():
            paths[name] = str(given_path(value).resolve())
    return replace(config, **paths)


def require_same_labels(dataset: Dataset, model: ModelConfig) -> None:
    for text, index in model.data_record["codes"].items():
        if index not in (IGNORED, dataset.scheme.classes.get(codes.from_text(text), index)):
            raise InputError(
                f"{dataset.layout.root}: the label {text} had another class when the run began"
            )


def training_module(
    model: Network, config: TrainConfig, dataset: Dataset, progress: Progress, trainer: Trainer
) -> TrainingModule:
    weights = _class_weights(config, dataset)
    if weights is not None:
        # No label is a void output, so its weight is never used.
        weights = nn.functional.pad(weights, (0, model.config.num_outputs - len(weights)))
    loss = Loss(
        config.loss_terms,
        weights,
        align_corners=model.align_corners,
        label_smoothing=config.label_smoothing,
    )
    epoch_length = steps_per_epoch(len(dataset.splits["train"]), config)
    model = adapt_to_devices(model, config, trainer)
    return TrainingModule(model, loss, config, epoch_length, progress)


def split_names(dataset: Dataset) -> dict[str, list[str]]:
    return {split: [s.name for s in samples] for split, samples in dataset.splits.items()}


def _class_weights(config: TrainConfig, dataset: Dataset) -> Tensor | None:
    weights, classes = config.class_weights, len(dataset.scheme.names)
    if isinstance(weights, tuple):
        if len(weights) != classes:
            raise InputError(f"{len(weights)} class weights for {classes} classes")
        return torch.tensor(weights, dtype=torch.float32)
    if weights == "log" or (weights == "auto" and dataset.task == "segmentation"):
        return torch.from_numpy(1 / np.log(1.1 + dataset.class_shares("train"))).float()
    return None
