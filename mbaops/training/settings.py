"""A run's config from its layers: the model's defaults, then a YAML file, then overrides."""

import difflib
import os
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from mbaops.data.tables import read_text
from mbaops.errors import InputError
from mbaops.models import is_custom_name, smp
from mbaops.models.config import CUSTOM, describe, matches
from mbaops.training.config import TrainConfig

RECIPES = Path(__file__).parent / "recipes"

_FROM_SCRATCH = {
    "optimizer": "muon",
    "lr": 0.015,
    "weight_decay": 0.02,
    "scale": (0.8, 1.25),
    "color": 0.1,
}
# What the ESPNets add to that, unless they are fine-tuned.
_NEW_ESPNET = {"loss": "cross_entropy+2*dice", "rare_crops": 0.5, "ema": 0.998}
_ON_A_BACKBONE = {"lr": 1e-3, "backbone_lr_scale": 0.5}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "espnet": _FROM_SCRATCH,
    "espnet_dbaspp": _FROM_SCRATCH,
    "deeplabv3plus": _ON_A_BACKBONE,
    "deeplabv3plus_wide": _ON_A_BACKBONE,
    "deeplabv3plus_mba": _ON_A_BACKBONE,
    "mpfanet": _ON_A_BACKBONE,
    "googlenet": {"batch": 64, "weight_decay": 0.05, "crop": 32, "scale": (1.0, 1.0), "shift": 4},
}
_FINE_TUNING = {"optimizer": "adamw", "lr": 1e-3, "backbone_lr_scale": 0.1, "cap_reset": "never"}
_WITH_A_TRANSFORM = {
    "scale": (1.0, 1.0),
    "flip": False,
    "color": 0.0,
    "shift": 0,
    "rare_crops": 0.0,
}
# A run whose config.yaml lacks one of these began without it, whatever the default is now.
_OFF_IN_OLDER_RUNS = {
    "vertical_flip": False,
    "quarter_turns": False,
    "rare_crops": 0.0,
    "accumulate": 1,
    "patience": None,
    "label_smoothing": 0.0,
    "ema": 0.0,
}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def given_settings(
    config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The typed settings of a YAML file or a named recipe, under `overrides`."""
    settings = {} if config is None else _read(config)
    overrides = typed(overrides)
    if "steps" in overrides:
        settings.pop("epochs", None)
    options = settings.get("options", {}) | overrides.get("options", {})
    return settings | overrides | {"options": options}


def stored_config(path: Path, overrides: Mapping[str, Any]) -> TrainConfig:
    """The config of a run that has begun, under `overrides`."""
    return resolve(_OFF_IN_OLDER_RUNS | given_settings(path, overrides))


def resolve(
    settings: Mapping[str, Any], fine_tunes: bool = False, has_transform: bool = False
) -> TrainConfig:
    """`settings` over the defaults of the model that they name."""
    if not settings.get("model"):
        raise InputError("training needs --model")
    if not (settings.get("data") or settings.get("images")):
        raise InputError("training needs --data, or --images and --masks")
    is_smp = settings["model"].startswith(smp.PREFIX)
    defaults = _ON_A_BACKBONE if is_smp else _MODEL_DEFAULTS.get(settings["model"], {})
    if fine_tunes or settings.get("init_from"):
        defaults = defaults | _FINE_TUNING
    elif defaults is _FROM_SCRATCH:
        defaults = defaults | _NEW_ESPNET
        # Dice and the crops both favour rare classes, and class weights would do so a third time.
        if settings.get("loss", defaults["loss"]) == defaults["loss"]:
            defaults["class_weights"] = "none"
    if has_transform:
        defaults = defaults | _WITH_A_TRANSFORM
    return TrainConfig(**(defaults | dict(settings)))


def typed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from YAML, flags or Python, converted to the types of `TrainConfig`."""
    annotations = get_type_hints(TrainConfig) | {"out": str}
    converted = {}
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        if name not in annotations:
            closest = difflib.get_close_matches(name, annotations, n=1)
            hint = f"did you mean {closest[0]!r}?" if closest else "see `mbaops train --help`"
            raise InputError(f"unknown setting {key!r}; {hint}")
        try:
            converted[name] = _convert(value, annotations[name])
        except ValueError as error:
            expected = describe(annotations[name])
            raise InputError(f"{key} must be {expected}, got {value!r:.80}") from error
    return converted


def parse_options(assignments: Iterable[str]) -> dict[str, Any]:
    """A model's options from NAME=VALUE texts, whose values are YAML: rates=[2,4,8]."""
    options = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"a model's option is given as NAME=VALUE, got {assignment!r}")
        try:
            options[name.replace("-", "_")] = yaml.safe_load(value)
        except yaml.YAMLError as error:
            raise InputError(f"cannot read the value of the option {assignment!r}") from error
    return options


def _read(config: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(config)
    if not path.is_file():
        if str(config) not in recipe_names():
            raise InputError(
                f"{config} is neither a file nor a recipe; the recipes are: "
                + ", ".join(recipe_names())
            )
        path = RECIPES / f"{config}.yaml"
    text = read_text(path)
    try:
        content = yaml.safe_load(text) or {}
        if not isinstance(content, dict):
            raise InputError("a config is a mapping of settings, such as `lr: 0.01`")
        is_of_a_run = path.name == "config.yaml" and path.with_name("split.json").exists()
        settings: dict[str, Any] = (_OFF_IN_OLDER_RUNS if is_of_a_run else {}) | typed(content)
        if is_of_a_run and is_custom_name(name := settings.get("model", "")):
            # A run's folder may come from anyone, and nothing imports a name with this prefix.
            settings["model"] = CUSTOM + name.removeprefix(CUSTOM)
        return settings
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{path}: {error}") from error


def _plain(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's, which a config file can hold."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _convert(value: Any, annotation: Any) -> Any:
    """Text is parsed where a number is due: flags are text, and so is 1e-3 to YAML."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    value = _plain(value)
    if origin in (Union, types.UnionType):
        for choice in arguments:
            with suppress(ValueError):
                return _convert(value, choice)
    elif origin is Literal:
        value = str(value)
    elif origin in (tuple, list):
        items = value.strip("[]()").replace(",", " ").split() if isinstance(value, str) else value
        if isinstance(items, tuple | list):
            value = origin(_convert(item, arguments[0]) for item in items)
    elif annotation is bool and isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    elif annotation in (int, float) and isinstance(value, str):
        value = annotation(value)
    elif annotation is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not matches(value, annotation):
        raise ValueError(value)
    return value
