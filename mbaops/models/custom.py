"""The user's own networks: given as a module, or by the name of a function that builds one."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from importlib import import_module, invalidate_caches
from typing import Any

from torch import nn

from mbaops.errors import InputError, is_out_of_memory
from mbaops.models import smp
from mbaops.models.config import CUSTOM, ModelConfig, Task, attached_config
from mbaops.models.network import Adapter, Network
from mbaops.models.probing import probe

_FUNCTION = re.compile(r"(?P<module>\w+(\.\w+)*):(?P<function>\w+(\.\w+)*)")
_CLASS_ARGUMENTS = ("num_classes", "classes", "n_classes", "out_channels")
_CHANNEL_ARGUMENTS = ("in_channels", "in_chans", "n_channels")


def as_network(
    model: nn.Module,
    num_classes: int | None = None,
    in_channels: int | None = None,
    task: Task | None = None,
) -> Network:
    """`model` itself if it is one of ours, and otherwise an `Adapter` around it.

    A module without a config is run on a few small inputs, in eval mode, to find its classes and
    the sizes that it takes. The other arguments say what is needed, and a model that does not
    meet them is refused. For any `task` but "classification", it must return maps.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"a model is a torch.nn.Module, got {type(model).__name__}")
    model = unwrapped(model)
    if isinstance(model, Adapter) and attached_config(model) is None:
        model = model.module
    config = attached_config(model) or _described(model, type(model).__name__, in_channels)
    _require_fit(config, num_classes, in_channels, task)
    return adapted(model, config)


def adapted(model: nn.Module, config: ModelConfig) -> Network:
    """As `as_network`, for a config that is known."""
    takes_any_size = isinstance(model, Adapter) or not (
        config.size_multiple > 1 or config.fixed_size
    )
    if isinstance(model, Network) and attached_config(model) is config and takes_any_size:
        return model
    return (smp.SmpAdapter if smp.is_plain_smp(model) else Adapter)(model, config)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile and data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def is_custom_name(name: str) -> bool:
    """Whether `name` stands for the user's own code, which `create_model` does not build."""
    return name.startswith(CUSTOM) or (":" in name and not name.startswith(smp.PREFIX))


def custom_model(name: str, num_classes: int, in_channels: int = 3, **options: Any) -> Network:
    """The network that the function "package.module:function" builds.

    This imports and runs code, so `name` must come from the user and never from a folder. The
    function is given `num_classes` and `in_channels` if it takes them, and the `options`.
    """
    module = build_module(name, num_classes, in_channels, options)
    config = attached_config(module) or _described(module, name, in_channels)
    _require_fit(config, None, in_channels, None)
    # The function may have changed a model of ours, so only the function can build it again.
    config = replace(config, architecture=CUSTOM + name, options=options)
    if isinstance(module, Network):
        module.config = config
    return adapted(module, config)


def build_module(
    name: str, num_classes: int, in_channels: int, options: dict[str, Any]
) -> nn.Module:
    """What the function `name` returns. The current directory is searched for it too."""
    if name.startswith(CUSTOM):
        raise needs_its_code(name)
    parts = _FUNCTION.fullmatch(name)
    if parts is None:
        raise InputError(f"your own model is named as package.module:function, got {name!r}")
    with _importable(os.getcwd()), _blaming(name):  # noqa: PTH109
        home: Any = import_module(parts["module"])
        function = reduce(getattr, parts["function"].split("."), home)
        if isinstance(function, nn.Module):
            raise InputError(f"{name} is a model; name a function or a class that builds one")
        module = function(**_arguments(function, num_classes, in_channels) | options)
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, got {type(module).__name__}")
    return unwrapped(module)


def needs_its_code(architecture: str) -> InputError:
    return InputError(
        f"{architecture.removeprefix(CUSTOM)!r} is not one of mbaops's networks, and mbaops runs "
        "no code that a folder names. Name the function that builds it with --model "
        "package.module:function, or in Python pass the module as model="
    )


def _described(module: nn.Module, name: str, in_channels: int | None) -> ModelConfig:
    if smp.is_plain_smp(module):
        return smp.describe(module, name)
    return probe(module, name, in_channels)


def _require_fit(
    config: ModelConfig, num_classes: int | None, in_channels: int | None, task: Task | None
) -> None:
    name, outputs = config.architecture.removeprefix(CUSTOM), config.num_outputs
    if task and (task == "classification") != (config.task == "classification"):
        shapes = [f"(N, {outputs}, H, W)", f"(N, {outputs})"]
        found, needed = shapes if task == "classification" else reversed(shapes)
        raise InputError(f"{name} returns logits of shape {found}, but {task} needs {needed}")
    if in_channels not in (None, config.in_channels):
        raise InputError(
            f"{name} takes images of {config.in_channels} channels, but these have {in_channels}"
        )
    if num_classes not in (None, outputs, config.num_classes):
        raise InputError(
            f"{name} has {outputs} output channels, but there are {num_classes} classes"
        )


def _arguments(function: Callable[..., Any], num_classes: int, in_channels: int) -> dict[str, int]:
    parameters = inspect.signature(function).parameters
    arguments = {}
    for names, value in ((_CLASS_ARGUMENTS, num_classes), (_CHANNEL_ARGUMENTS, in_channels)):
        if name := next((name for name in names if name in parameters), None):
            arguments[name] = value
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and arguments.keys().isdisjoint(_CLASS_ARGUMENTS):
        arguments["num_classes"] = num_classes
    return arguments


@contextmanager
def _importable(folder: str) -> Iterator[None]:
    """An installed command, unlike `python -m`, does not search the current directory."""
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The code is the user's, and so are its errors.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"cannot build {name}: {type(error).__name__}: {error}") from error
