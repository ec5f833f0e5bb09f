"""Builds any of the networks by name."""

import inspect
import json
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, get_type_hints

from mbaops.errors import InputError, choices
from mbaops.models import smp
from mbaops.models.config import (
    FORMAT_2_OPTIONS,
    ModelConfig,
    Preprocessing,
    Task,
    default_ignore_index,
    describe,
    matches,
)
from mbaops.models.custom import is_custom_name, needs_its_code
from mbaops.models.network import Network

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
_NOT_OPTIONS = ("num_classes", "in_channels", "pretrained_backbone")


def create_model(
    name: str,
    num_classes: int,
    in_channels: int = 3,
    pretrained_backbone: bool | str | os.PathLike[str] = False,
    **options: Any,
) -> Network:
    """Builds a network, with its `ModelConfig` as the attribute `config`.

    Args:
        name: one of `MODEL_NAMES`, or "smp:" and an architecture of segmentation_models.pytorch,
            such as "smp:Unet", whose encoder is the option `backbone`.
        num_classes: channels of the logits.
        in_channels: bands of the images. A pretrained first layer is summed for one band, and
            repeated and scaled for several.
        pretrained_backbone: True to download the backbone's ImageNet weights, or the path of a
            file that holds them. `config.preprocessing` has the mean and deviation that they need.
        options: those that `model_options(name)` lists.
    """
    if isinstance(in_channels, bool | str | os.PathLike) and pretrained_backbone is False:
        # Programs for release 0.1 give `pretrained_backbone` in the third place.
        in_channels, pretrained_backbone = 3, in_channels  # type: ignore[assignment]
    if isinstance(pretrained_backbone, os.PathLike):
        pretrained_backbone = os.fspath(pretrained_backbone)
    name, task = _canonical(name), model_task(name)
    num_classes, in_channels = operator.index(num_classes), operator.index(in_channels)
    check_options(name, options)
    # Defaults are recorded too, so that a saved model outlives a change of default.
    recorded = json.loads(json.dumps(model_options(name) | options))
    recorded = {k: v for k, v in recorded.items() if v is not None or k not in FORMAT_2_OPTIONS}
    size = (32, 32) if task == "classification" else None
    config = ModelConfig(
        name,
        num_classes,
        recorded,
        task,
        preprocessing=Preprocessing(size=size).with_channels(in_channels),
        ignore_index=default_ignore_index(task, num_classes),
    )
    if name.startswith(smp.PREFIX):
        return smp.create(config, pretrained_backbone)

    model = _builder(name)(num_classes, pretrained_backbone, in_channels=in_channels, **options)
    if (backbone := model.backbone_module()) is not None:
        trained_with = {name: backbone.pretrained_cfg[name] for name in ("mean", "std")}
        preprocessing = Preprocessing(**trained_with).with_channels(in_channels)
        config = replace(config, preprocessing=preprocessing)
    model.config = config
    return model


def model_task(name: str) -> Task:
    """What a new model of this name does."""
    return "classification" if name == "googlenet" else "segmentation"


def model_options(name: str) -> dict[str, Any]:
    """The options that `create_model` takes for `name`, with their defaults."""
    return {option: default for option, (default, _) in _options(name).items()}


def check_options(name: str, options: Mapping[str, Any]) -> None:
    """Refuses an unknown model, an option that it lacks, and a value of the wrong type."""
    known = _options(name)
    for option, value in options.items():
        if option not in known:
            raise InputError(f"{name} has no option {option!r}{choices(option, known)}")
        if not matches(value, annotation := known[option][1]):
            raise InputError(f"{name}: {option} must be {describe(annotation)}, got {value!r}")


def _options(name: str) -> dict[str, tuple[Any, Any]]:
    """The default and the type of each option."""
    if (name := _canonical(name)).startswith(smp.PREFIX):
        return smp.options_of(name)
    annotations = get_type_hints(_builder(name))
    return {
        option: (parameter.default, annotations[option])
        for option, parameter in inspect.signature(_builder(name)).parameters.items()
        if option not in _NOT_OPTIONS
    }


def _canonical(name: str) -> str:
    """A known model's name."""
    if name in _FAMILIES:
        return name
    if is_custom_name(name):
        raise needs_its_code(name)
    if name.startswith(smp.PREFIX):
        return smp.canonical(name)
    others = "; or smp:Unet and smp's other architectures, or package.module:function"
    raise InputError(f"there is no model {name!r}{choices(name, MODEL_NAMES)}{others}")


def _builder(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"mbaops.models.{_FAMILIES[name]}"), name)
