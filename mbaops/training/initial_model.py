"""The model with which a run starts: new, on a pretrained backbone, or from another model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mbaops.data.dataset import Dataset, require_task
from mbaops.data.matching import is_numbered
from mbaops.errors import InputError
from mbaops.models import Network, as_network, create_model, custom_model, load
from mbaops.models.config import CUSTOM, ModelConfig, attached_config, set_config
from mbaops.models.folder import change_of_layers
from mbaops.models.registry import model_options
from mbaops.training.config import TrainConfig
from mbaops.training.fine_tuning import carry_over, match_classes


def model_to_fine_tune(init_from: str | None, own: nn.Module | str | None) -> Network | None:
    """That of the folder `init_from`, or the user's `own` module if it knows classes already."""
    if init_from:
        return as_network(load(init_from, own))
    if not isinstance(own, nn.Module) or (known := attached_config(own)) is None:
        return None
    # A new model may have been given names, but its last norm has seen no images.
    means = [part.running_mean for part in own.modules() if isinstance(part, nn.BatchNorm2d)]
    is_new = any(mean is not None and not mean.any() for mean in means[-1:])
    is_trained = known.data_record or not (is_new or is_numbered(known.class_names))
    return as_network(own) if is_trained else None


def initial_model(
    config: TrainConfig, dataset: Dataset, source: Network | None, own: nn.Module | str | None
) -> tuple[Network, Dataset]:
    """The model, and the data as it takes them. What is kept of `source` is added to their notes.

    `source` is the model to fine-tune. `own` is the user's module, which is trained in place, or
    the function that builds one.
    """
    scheme = dataset.scheme
    if source is not None:
        model = _adapted(source, config, dataset, own)
    elif own is None:
        pretrained = config.pretrained
        if pretrained is True:
            pretrained = "backbone" in model_options(config.model)
        model = _create(config, dataset, len(scheme.names), config.model_options, None, pretrained)
    else:
        model = _create(config, dataset, len(scheme.names), config.model_options, own)
        dataset = dataset.for_one_logit() if model.config.num_outputs == 1 else dataset
        scheme = dataset.scheme
        _require_outputs(model, len(scheme.names))

    usual = model.config.preprocessing
    preprocessing = replace(dataset.for_model(usual).preprocessing, size=config.size or usual.size)
    if dataset.task == "classification":
        preprocessing = replace(preprocessing, size=dataset.crop_size(config.crop))
    model.config = replace(
        model.config,
        task=dataset.task,
        class_names=scheme.names,
        palette=scheme.palette,
        preprocessing=preprocessing,
        ignore_index=scheme.ignore,
        metadata={"data": dataset.record()},
    )
    if isinstance(own, nn.Module) and not model.config.is_custom and change_of_layers(model):
        # Its layers are no longer those that its name builds, so only the user can build it.
        model.config = replace(model.config, architecture=CUSTOM + model.config.architecture)
    return model, replace(dataset, preprocessing=preprocessing)


def _create(
    config: TrainConfig,
    dataset: Dataset,
    outputs: int,
    options: dict[str, Any],
    own: nn.Module | str | None,
    pretrained: bool | str = False,
) -> Network:
    channels = dataset.preprocessing.in_channels
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if own is not None:
            if isinstance(config.pretrained, str) and not config.init_from:
                raise InputError(f"your own model must load {config.pretrained} itself")
            built = custom_model(own, outputs, channels, **options) if isinstance(own, str) else own
            model = as_network(built, None, channels, dataset.task)
            _require_trainable(model)
            return model
        model = create_model(config.model, outputs, channels, pretrained, **options)
    if "classification" in (model.config.task, dataset.task):
        require_task(dataset.layout, model.config.task, config.model)
    return model


def _require_trainable(model: Network) -> None:
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if not dtypes:
        raise InputError("the model is frozen: none of its parameters has requires_grad")
    if others := dtypes - {torch.float32}:
        raise InputError(
            f"the model's weights are {others.pop()}, and training needs float32: call its "
            "float(). The setting precision chooses mixed precision"
        )


def _require_outputs(model: Network, classes: int) -> None:
    config = model.config
    if classes in (config.num_outputs, config.num_classes):
        return
    remedy = "build it with one for each class"
    if config.data_record and not config.is_custom:
        remedy = "to give it other classes, pass its folder as init_from in place of the module"
    elif classes < config.num_outputs:
        remedy += ", or give --classes or --class-file if the masks lack some"
    raise InputError(
        f"{config.architecture.removeprefix(CUSTOM)} has {config.num_outputs} output channels, "
        f"but there are {classes} classes; {remedy}"
    )


@contextmanager
def borrowed_module(
    own: nn.Module, before: ModelConfig | None, model: Network, has_learnt: Callable[[], bool]
) -> Iterator[None]:
    """Hands the user's module back, however the run of its network `model` ends.

    It gets the run's config only once it `has_learnt` those classes, and otherwise keeps the one
    from `before`. So a second attempt after an error does not take it for a trained model.
    """
    device = next((parameter.device for parameter in own.parameters()), None)
    momenta = {part: part.momentum for part in own.modules() if isinstance(part, nn.BatchNorm2d)}
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        own.zero_grad()
        if config := model.config if has_learnt() else before:
            set_config(own, config)
        own.eval().to(device)


def _adapted(
    source: Network, config: TrainConfig, dataset: Dataset, own: nn.Module | str | None
) -> Network:
    """A model for the data's classes that predicts as `source` does, on those that they share."""
    start, names = source.config, dataset.scheme.names
    match = match_classes(dataset.scheme, start)
    outputs = match.outputs
    if dataset.task == "segmentation" and set(outputs) == set(range(start.num_classes)):
        outputs = [*outputs, *range(start.num_classes, start.num_outputs)]

    options = dict(start.options) if own is None or start.is_custom else {}
    if own is None and isinstance(width := getattr(source, "decoder_width", None), int):
        # ESPNet's decoder has a channel for each class. It is too narrow for many more of them.
        options["decoder_width"] = width if match.is_related or len(names) <= 2 * width else None
    model = _create(config, dataset, len(outputs), options | config.model_options, own)
    _require_outputs(model, len(outputs))
    if misfits := carry_over(source, model, outputs):
        warnings.warn(misfits, stacklevel=1)

    # A fixed input size belongs to the scenes that the model knows.
    size = start.preprocessing.size if match.is_related else None
    preprocessing = replace(start.preprocessing, size=size)
    model.config = replace(model.config, preprocessing=preprocessing)
    dataset.notes.append(match.note)
    if start.preprocessing.size and not config.size and dataset.task != "classification":
        height, width = start.preprocessing.size
        how = "are resized" if size else "keep their size, and are no longer resized"
        dataset.notes.append(f"images {how} to the model's {width}x{height}")
    if isinstance(config.pretrained, str):
        dataset.notes.append(f"{config.pretrained} is not read: --init-from gives the weights")
    return model
