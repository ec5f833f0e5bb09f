"""Builds any of the networks by name."""

import difflib
import inspect
import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, get_type_hints

from torch import nn

from mbaops.errors import InputError
from mbaops.models.config import ModelConfig, Preprocessing, Task, describe, matches

# Each model's builder has the model's name. Its module is imported on first use, since some
# families need timm and others only torch.
_FAMILIES = {
    "deeplabv3plus": "deeplab",
    "deeplabv3plus_wide": "deeplab",
    "deeplabv3plus_mba": "deeplab",
    "espnet": "espnet",
    "espnet_dbaspp": "espnet",
    "mpfanet": "mpfanet",
    "googlenet": "googlenet",
}
MODEL_NAMES = tuple(_FAMILIES)


def create_model(
    name: str,
    num_classes: int,
    pretrained_backbone: bool | str | os.PathLike[str] = False,
    **options: Any,
) -> nn.Module:
    """Builds the network `name`, with its `ModelConfig` as the attribute `config`.

    `pretrained_backbone` is True to download the backbone's ImageNet weights, or the path of a
    file that holds them. `config.preprocessing` has the mean and deviation that the backbone
    expects. `model_options(name)` lists the options.
    """
    check_options(name, options)
    # Defaults are recorded too, so that a saved model outlives a change of default.
    recorded = json.loads(json.dumps(model_options(name) | options))
    num_classes = operator.index(num_classes)
    if model_task(name) == "classification":
        cifar = Preprocessing(size=(32, 32))
        config = ModelConfig(
            name, num_classes, recorded, "classification", preprocessing=cifar, ignore_index=None
        )
    else:
        ignore_index = 255 if num_classes <= 255 else None
        config = ModelConfig(name, num_classes, recorded, ignore_index=ignore_index)

    if isinstance(pretrained_backbone, os.PathLike):
        pretrained_backbone = os.fspath(pretrained_backbone)
    model = _builder(name)(num_classes, pretrained_backbone=pretrained_backbone, **options)
    if (backbone := getattr(model, "backbone", None)) is not None:
        trained_with = {name: backbone.pretrained_cfg[name] for name in ("mean", "std")}
        config = replace(config, preprocessing=Preprocessing(**trained_with))
    model.config = config
    return model


def model_task(name: str) -> Task:
    """What a new model of this name does."""
    return "classification" if name == "googlenet" else "segmentation"


def model_options(name: str) -> dict[str, Any]:
    """The options that `create_model` takes for `name`, with their defaults."""
    parameters = inspect.signature(_builder(name)).parameters
    return {
        option: parameter.default
        for option, parameter in parameters.items()
        if option not in ("num_classes", "pretrained_backbone")
    }


def check_options(name: str, options: Mapping[str, Any]) -> None:
    """Refuses an unknown model, an option that it lacks, and a value of the wrong type."""
    known, annotations = model_options(name), get_type_hints(_builder(name))
    for option, value in options.items():
        if option not in known:
            raise InputError(f"{name} has no option {option!r}{_choices(option, known)}")
        if not matches(value, annotations[option]):
            expected = describe(annotations[option])
            raise InputError(f"{name}: {option} must be {expected}, got {value!r}")


def _builder(name: str) -> Callable[..., Any]:
    if name not in _FAMILIES:
        raise InputError(f"there is no model {name!r}{_choices(name, MODEL_NAMES)}")
    return getattr(import_module(f"mbaops.models.{_FAMILIES[name]}"), name)


def _choices(given: str, known: Iterable[str]) -> str:
    closest = difflib.get_close_matches(str(given), known, n=1)
    hint = f" (did you mean {closest[0]!r}?)" if closest else ""
    return f"{hint}; choose from: {', '.join(known)}"
