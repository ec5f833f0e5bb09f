"""The model with which a run starts: new, on a pretrained backbone, or from another model."""

from dataclasses import replace

import torch
from torch import nn

from mbaops.data.dataset import Dataset, require_task
from mbaops.models import config_of, create_model
from mbaops.models.registry import model_options
from mbaops.training.config import TrainConfig


def initial_model(
    config: TrainConfig, dataset: Dataset, source: nn.Module | None, notes: list[str]
) -> nn.Module:
    """`source` is the model to fine-tune. Its layers are kept wherever their shapes still fit."""
    options, pretrained = config.model_options, config.pretrained
    if source is not None:
        options, pretrained = config_of(source).options | options, False
    elif pretrained is True:
        pretrained = "backbone" in model_options(config.model)

    scheme = dataset.scheme
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = create_model(config.model, len(scheme.names), pretrained, **options)
    classifies = config_of(model).task == "classification"
    if classifies or dataset.task == "classification":
        require_task(dataset.layout, config_of(model).task, config.model)
    if source is not None:
        notes.append(_copy_matching_layers(source, model))

    size = dataset.crop_size(config.crop) if classifies else None
    model.config = replace(  # type: ignore[assignment]
        config_of(model),
        task=dataset.task,
        class_names=scheme.names,
        palette=scheme.palette,
        preprocessing=replace(config_of(source or model).preprocessing, size=size),
        ignore_index=scheme.ignore,
        metadata={"data": dataset.record()},
    )
    return model


def _copy_matching_layers(source: nn.Module, model: nn.Module) -> str:
    given, own = source.state_dict(), model.state_dict()
    misfits = {
        _layer(key)
        for key, tensor in own.items()
        if key not in given or given[key].shape != tensor.shape
    }
    model.load_state_dict({key: own[key] if _layer(key) in misfits else given[key] for key in own})
    layers = len(set(map(_layer, own)))
    return f"fine-tuning keeps {layers - len(misfits)} of {layers} layers; the others start anew"


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
