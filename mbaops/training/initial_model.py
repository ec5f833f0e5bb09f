"""The model with which a run starts: new, on a pretrained backbone, or from another model."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mbaops.data.dataset import Dataset, require_task
from mbaops.models import config_of, create_model
from mbaops.models.registry import model_options
from mbaops.training.config import TrainConfig
from mbaops.training.fine_tuning import carry_over, match_classes


def initial_model(config: TrainConfig, dataset: Dataset, source: nn.Module | None) -> nn.Module:
    """`source` is the model to fine-tune. What is kept of it is added to the data set's notes."""
    scheme = dataset.scheme
    if source is None:
        pretrained = config.pretrained
        if pretrained is True:
            pretrained = "backbone" in model_options(config.model)
        model = _create(config, dataset, len(scheme.names), pretrained, config.model_options)
    else:
        model = _adapted(source, config, dataset)

    own = config_of(model).preprocessing
    preprocessing = replace(dataset.for_model(own).preprocessing, size=config.size or own.size)
    if dataset.task == "classification":
        preprocessing = replace(preprocessing, size=dataset.crop_size(config.crop))
    model.config = replace(  # type: ignore[assignment]
        config_of(model),
        task=dataset.task,
        class_names=scheme.names,
        palette=scheme.palette,
        preprocessing=preprocessing,
        ignore_index=scheme.ignore,
        metadata={"data": dataset.record()},
    )
    return model


def _create(
    config: TrainConfig,
    dataset: Dataset,
    outputs: int,
    pretrained: bool | str,
    options: dict[str, Any],
) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = create_model(
            config.model,
            outputs,
            dataset.preprocessing.in_channels,
            pretrained_backbone=pretrained,
            **options,
        )
    if "classification" in (config_of(model).task, dataset.task):
        require_task(dataset.layout, config_of(model).task, config.model)
    return model


def _adapted(source: nn.Module, config: TrainConfig, dataset: Dataset) -> nn.Module:
    """A model for the data's classes that predicts as `source` does, on those that they share."""
    start, names = config_of(source), dataset.scheme.names
    match = match_classes(dataset.scheme, start)
    outputs = match.outputs
    if dataset.task == "segmentation" and set(outputs) == set(range(start.num_classes)):
        outputs = [*outputs, *range(start.num_classes, start.num_outputs)]

    options = dict(start.options)
    if isinstance(width := getattr(source, "decoder_width", None), int):
        # ESPNet's decoder has a channel for each class. It is too narrow for many more of them.
        options["decoder_width"] = width if match.is_related or len(names) <= 2 * width else None
    model = _create(config, dataset, len(outputs), False, options | config.model_options)
    if misfits := carry_over(source, model, outputs):
        warnings.warn(misfits, stacklevel=1)

    # A fixed input size belongs to the scenes that the model knows.
    size = start.preprocessing.size if match.is_related else None
    preprocessing = replace(start.preprocessing, size=size)
    model.config = replace(config_of(model), preprocessing=preprocessing)  # type: ignore[assignment]
    dataset.notes.append(match.note)
    if start.preprocessing.size and not config.size and dataset.task != "classification":
        height, width = start.preprocessing.size
        how = "are resized" if size else "keep their size, and are no longer resized"
        dataset.notes.append(f"images {how} to the model's {width}x{height}")
    if isinstance(config.pretrained, str):
        dataset.notes.append(f"{config.pretrained} is not read: --init-from gives the weights")
    return model
