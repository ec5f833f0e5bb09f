"""Folders and Hub repositories that `save_pretrained` of segmentation_models.pytorch wrote."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mbaops.errors import InputError
from mbaops.models import labels, smp
from mbaops.models.config import Color, ModelConfig, Preprocessing
from mbaops.models.folder import CONFIG_FILE, WEIGHTS_FILE, locate, save
from mbaops.models.importers.checkpoint import check_unused, look_up
from mbaops.models.registry import create_model
from mbaops.models.weight_files import read_safetensors

_PRESETS = {"camvid": labels.CAMVID, "cityscapes": labels.CITYSCAPES, "voc": labels.VOC}
_TRANSFORM_FILES = ("albumentations_config.json", "albumentations_config_eval.json")
# The names that earlier releases of smp had for these arguments.
_RENAMED = {
    "decoder_use_batchnorm": "decoder_use_norm",
    "psp_use_batchnorm": "decoder_use_norm",
    "upscale_mode": "decoder_interpolation",
}
# The network pads for itself, and masks are always of the whole image.
_WITHOUT_EFFECT = {"NoOp", "PadIfNeeded", "ToTensor", "ToTensorV2"}
_OTHER_SIZES = {"CenterCrop", "LongestMaxSize", "SmallestMaxSize"}


def import_smp(
    folder_or_hub_id: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    preset: Literal["camvid", "cityscapes", "voc"] | None = None,
    class_names: Sequence[str] | None = None,
    palette: Sequence[Color] = (),
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: Sequence[int] | None = None,
    multilabel: bool = False,
    overwrite: bool = False,
) -> ModelConfig:
    """Writes the model folder `out` from one of smp's, and returns its config.

    The preprocessing is that of the folder's Albumentations file, and otherwise the encoder's.

    Args:
        preset: the data set that supplies class names and colours.
        class_names: one for each output. With neither, the classes are numbered.
        palette: a colour for each of `class_names`.
        mean, std: one for each band, on the scale 0 to 1. They replace the Albumentations file.
        size: the height and width to which images are resized.
        multilabel: each output is a mask of its own. One output, or a sigmoid, implies this.
    """
    check_unused(out, overwrite)
    classes = {} if preset is None else look_up(_PRESETS, preset)
    files = [CONFIG_FILE, WEIGHTS_FILE, *_TRANSFORM_FILES]
    folder = locate(folder_or_hub_id, files, bare_id_is_hub=True)
    arguments = _read_json(folder / CONFIG_FILE)
    if not isinstance(arguments.get("_model_class"), str):
        raise InputError(f"{folder / CONFIG_FILE} has no _model_class, so smp did not write it")
    name = smp.canonical(smp.PREFIX + arguments["_model_class"])
    arguments = {_RENAMED.get(k, k): v for k, v in arguments.items() if not k.startswith("_")}
    outputs, channels = arguments.get("classes", 1), arguments.get("in_channels", 3)
    if type(outputs) is not int or type(channels) is not int:
        raise InputError(f"{folder / CONFIG_FILE}: classes and in_channels must be integers")
    names = tuple(class_names or classes)
    if names and len(names) != outputs:
        raise InputError(f"{len(names)} class names for a model of {outputs} outputs")

    model: Any = create_model(name, outputs, channels, **smp.options_in(name, arguments))
    _fill(model.module, folder / WEIGHTS_FILE, name)
    is_multilabel = multilabel or outputs == 1 or arguments.get("activation") == "sigmoid"
    model.config = replace(
        model.config,
        task="multilabel" if is_multilabel else "segmentation",
        class_names=names,
        palette=tuple(palette if class_names else classes.values()),
        preprocessing=_preprocessing(folder, model.config.preprocessing, mean, std, size),
    )
    save(model, out)
    return model.config


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no JSON object")
    return content


def _fill(module: Any, path: Path, name: str) -> None:
    if not path.is_file():
        raise InputError(f"{path.parent} has no {path.name}, and only safetensors are read")
    # A classification head only helps in training.
    weights = read_safetensors(path)
    weights = {key: t for key, t in weights.items() if not key.startswith("classification_head.")}
    try:
        module.load_state_dict(weights)  # smp's own method knows its earlier keys.
    except RuntimeError as error:
        cause = " ".join(str(error).partition("\n")[2].split())[:300]
        raise InputError(f"{path} does not fit {name}: {cause}") from error


def _preprocessing(
    folder: Path,
    encoders: Preprocessing,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    size: Sequence[int] | None,
) -> Preprocessing:
    if (mean is None) != (std is None):
        raise InputError("give --mean and --std together")
    path = next((folder / name for name in _TRANSFORM_FILES if (folder / name).is_file()), None)
    found: dict[str, Any] = {}
    if mean is not None:
        found = {"mean": mean, "std": std}
    elif path is not None:
        pipeline = _read_json(path).get("transform")
        try:
            found = _from_albumentations(pipeline, len(encoders.mean), size is not None)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = error if isinstance(error, InputError) else f"it is malformed ({error!r})"
            raise InputError(
                f"cannot follow {path}: {cause}. Give --mean, --std and --size in its place"
            ) from error
    if size:
        found["size"] = size
    preprocessing = replace(encoders, **found)
    if len(preprocessing.mean) != len(encoders.mean):
        raise InputError(f"{len(preprocessing.mean)} means for {len(encoders.mean)} input channels")
    return preprocessing


def _from_albumentations(pipeline: Any, channels: int, has_size: bool) -> dict[str, Any]:
    """Each step maps x to (x - mean) / std, so that a chain of them is one such map too."""
    found: dict[str, Any] = {}
    mean, std = [0.0] * channels, [1.0] * channels
    for kind, step in _steps(pipeline):
        shifts: Any = 0.0
        if step.get("p", 1) != 1 and not step.get("always_apply"):
            raise InputError(f"its {kind} is applied at random")
        if kind == "Normalize" and step.get("normalization", "standard") == "standard":
            white = step.get("max_pixel_value", 255)
            shifts, scales = (
                [v * white for v in _each(step[k], channels)] for k in ("mean", "std")
            )
        elif kind == "ToFloat":
            scales = [step.get("max_value") or 255]
        elif kind == "Resize":
            found["size"] = step["height"], step["width"]
            continue
        elif kind in _OTHER_SIZES | _WITHOUT_EFFECT:
            if kind in _OTHER_SIZES and not has_size:
                warnings.warn(
                    f"mbaops has no {kind}, so that step is left out; --size sets a working size",
                    stacklevel=1,
                )
            continue
        else:
            raise InputError(f"mbaops has no step like its {kind}")
        mean = [m + s * d for m, s, d in zip(mean, _each(shifts, channels), std, strict=True)]
        std = [d * s for d, s in zip(std, _each(scales, channels), strict=True)]
    return found | {"mean": [m / 255 for m in mean], "std": [d / 255 for d in std]}


def _steps(step: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    kind = step["__class_fullname__"].rpartition(".")[2]
    if kind == "Compose":
        for inner in step["transforms"]:
            yield from _steps(inner)
    else:
        yield kind, step


def _each(value: Any, channels: int) -> list[float]:
    values = [float(v) for v in (value if isinstance(value, list) else [value])]
    return values * channels if len(values) == 1 else values
