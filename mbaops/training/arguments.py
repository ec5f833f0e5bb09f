"""What `train` takes in Python: the settings, and objects that no config file can hold."""

import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ParamSpec, TypeVar

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import nn

from mbaops.data.options import option
from mbaops.data.torch_datasets import Normalization, TorchData, TorchDatasets, as_source
from mbaops.data.transform import Transform
from mbaops.errors import InputError
from mbaops.models import is_custom_name
from mbaops.models.config import CUSTOM, attached_config
from mbaops.models.custom import unwrapped
from mbaops.training.config import LOSSES, TrainConfig

# What config.yaml has for `data` where a run was given torch Datasets.
DATASETS = "<torch Datasets>"

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
_FIRST = ("config", "model", "data", "out", "transform", "callbacks", "logger", "normalized")


@dataclass(frozen=True, kw_only=True)
class TrainArguments(TrainConfig):
    """Never built: `help` and editors show its fields as the arguments of `train`."""

    config: _Path | None = field(
        default=None, kw_only=False, metadata={"help": "YAML file of settings, or a recipe's name"}
    )
    model: str | nn.Module = option(  # type: ignore[assignment]
        "", "a name such as espnet_dbaspp or smp:Unet, package.module:function, or a module"
    )
    data: _Path | TorchData = option(  # type: ignore[assignment]
        "",
        "a folder, or torch Datasets of (image, mask): one, or those for training and validation",
    )
    init_from: _Path | None = option(None, "model folder or hf://owner/name to fine-tune")  # type: ignore[assignment]
    out: _Path | None = option(None, "new folder for the run")
    transform: Transform | None = option(
        None, "albumentations-style or plain (image, mask) function"
    )
    callbacks: Callback | Iterable[Callback] | None = option(None, "Lightning's callbacks")
    logger: Logger | Iterable[Logger] | bool | None = option(None, "Lightning's loggers")
    normalized: Normalization = option(
        None, "(mean, std) that the Datasets have applied, or False for raw values below zero"
    )
    verbose: bool = option(True, "print notes and progress")


@dataclass(frozen=True)
class Objects:
    """`model` is the user's own: a module, or the name of a function that they gave themselves."""

    model: nn.Module | str | None
    data: TorchDatasets | None
    transform: Transform | None
    callbacks: object
    logger: object

    @property
    def model_name(self) -> str:
        """What config.yaml calls `model`. Nothing imports such a name."""
        if not isinstance(self.model, nn.Module):
            return CUSTOM + str(self.model).removeprefix(CUSTOM)
        config = attached_config(self.model)
        return config.architecture if config else CUSTOM + type(self.model).__name__


def take_objects(arguments: Mapping[str, Any]) -> tuple[Objects, dict[str, Any]]:
    """The objects among the arguments, and the remaining settings."""
    settings = dict(arguments)
    model = data = None
    if isinstance(settings.get("model"), nn.Module):
        model = unwrapped(settings.pop("model"))
    elif not isinstance(given := settings.get("model", ""), str):
        raise InputError(f"model is a name or a torch.nn.Module, got {given!r:.80}")
    elif is_custom_name(given):
        model = settings.pop("model")
    if callable(loss := settings.get("loss")):
        raise InputError(
            f"loss names one of {', '.join(LOSSES)}, or a sum such as 'focal+2*dice'; "
            f"got {loss!r:.80}"
        )
    source = as_source(settings.get("data"), settings.pop("normalized", None))
    if isinstance(source, TorchDatasets):
        data, settings["data"] = source, DATASETS
    others = (settings.pop(name, None) for name in ("transform", "callbacks", "logger"))
    return Objects(model, data, *others), settings


def takes_fields_of(
    arguments: Callable[_Parameters, Any],
) -> Callable[[Callable[..., _Result]], Callable[_Parameters, _Result]]:
    """Gives a function of `**keywords` the signature and the help of a dataclass.

    The function still gets only the keywords that were passed, and so can tell them from defaults.
    """

    def decorate(function: Any) -> Any:
        by_name = {item.name: item for item in fields(arguments)}  # type: ignore[arg-type]
        parameters, lines = [], [inspect.cleandoc(function.__doc__ or ""), "", "Args:"]
        for name in dict.fromkeys([*_FIRST, *TrainConfig.__annotations__, *by_name]):
            item, kinds = by_name[name], inspect.Parameter
            kind = kinds.KEYWORD_ONLY if item.kw_only else kinds.POSITIONAL_OR_KEYWORD
            default = item.default if item.default_factory is MISSING else item.default_factory()
            parameters.append(inspect.Parameter(name, kind, default=default))
            text = f"{name}={default!r}: {item.metadata['help']}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        function.__signature__ = inspect.signature(function).replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate
