"""Model folders: config.json beside model.safetensors, on disk or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from mbaops.atomic import atomic_write
from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.models.config import ModelConfig, config_of
from mbaops.models.registry import check_options, create_model

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `create_model` or `load` to `folder`, with its `config`.

    An earlier mbaops model in the folder is replaced, but only once the new one is on the disk.
    """
    require("train", "safetensors")
    import safetensors.torch

    model = _unwrapped(model)
    config, folder = config_of(model), Path(folder)
    weights = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in model.state_dict().items()
    }
    with torch.device("meta"):
        difference = first_difference(weights, _build(config).state_dict())
    if difference:
        raise InputError(
            f"this model could not be loaded again as {config.architecture}: {difference}. "
            "Save it before freezing it or changing its layers."
        )

    previous = _replaced_config(folder)
    if previous is None:
        _protect_other_weights(folder / WEIGHTS_FILE, weights)
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / CONFIG_FILE) as config_draft:
        config_draft.write_text(_render(config), encoding="utf-8")
        with atomic_write(folder / WEIGHTS_FILE) as weights_draft:
            weights_draft.write_bytes(safetensors.torch.save(weights, metadata={"format": "pt"}))
            if previous not in (None, config):
                # A crash between the two renames must not leave new weights under old names.
                (folder / CONFIG_FILE).unlink()


def load(folder_or_hub_id: str | os.PathLike[str]) -> nn.Module:
    """The model in a folder, or in the Hub repository "owner/name[@revision]", in eval mode.

    The model is on the CPU, in float32. Loading a folder downloads nothing.
    """
    require("train", "safetensors")
    import safetensors.torch

    folder = _locate(folder_or_hub_id)
    config = read_config(folder)
    try:
        weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder / WEIGHTS_FILE} is missing or damaged: {error}") from error
    try:
        return assemble(config, weights)
    except InputError as error:
        raise InputError(f"cannot load {folder}: {error}") from error


def read_config(folder: Path) -> ModelConfig:
    """The config of a model folder."""
    path = folder / CONFIG_FILE
    if not path.is_file():
        inner = folder / "model"
        hint = f"; did you mean {inner}?" if (inner / CONFIG_FILE).is_file() else ""
        raise InputError(f"{folder} is not a model folder: it has no {CONFIG_FILE}{hint}")
    try:
        return ModelConfig.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def assemble(config: ModelConfig, weights: Mapping[str, Tensor]) -> nn.Module:
    """The model that `config` describes, holding `weights`, in eval mode."""
    model = _build(config)
    difference = first_difference(weights, model.state_dict())
    if difference:
        raise InputError(f"the weights do not fit {config.architecture}: {difference}")
    model.load_state_dict(weights)
    return model.eval()


def first_difference(given: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Names the first key or shape by which two state dicts differ."""
    for key, tensor in expected.items():
        if key not in given:
            return f"{key} is missing"
        if given[key].shape != tensor.shape:
            return f"{key} has shape {tuple(given[key].shape)}, expected {tuple(tensor.shape)}"
    return next((f"{key} is not expected" for key in given if key not in expected), None)


def _build(config: ModelConfig) -> nn.Module:
    # An option named as one of create_model's own arguments would be taken for it.
    check_options(config.architecture, config.options)
    with torch.random.fork_rng(devices=[]):
        model = create_model(config.architecture, config.num_outputs, **config.options)
    model.config = config  # type: ignore[assignment]
    return model


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile and data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _replaced_config(folder: Path) -> ModelConfig | None:
    """The config that saving to `folder` would replace. Other programs' files are protected."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; a model is saved as a folder")
    if not (folder / CONFIG_FILE).exists():
        return None
    try:
        return read_config(folder)
    except InputError as error:
        raise InputError(f"not overwriting {folder}; save to another folder ({error})") from error


def _protect_other_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Weights without a config are another program's, unless a save of this model was cut short."""
    import safetensors

    if not path.exists():
        return
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        if set(file.keys()) == set(weights):
            return
    raise InputError(f"not overwriting {path}, which is not this model's; save to another folder")


def _render(config: ModelConfig) -> str:
    """JSON with one key a line."""
    lines = (
        f'  "{key}": {json.dumps(value, ensure_ascii=False)}'
        for key, value in config.to_json().items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file; give the model folder, which holds {CONFIG_FILE}")
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # "runs/typo" beside a folder "runs" is a mistyped path, not a stranger's repository.
    if hub_id is None or Path(hub_id["owner"]).exists():
        raise InputError(f"there is no model folder {path}")

    require("train", "huggingface_hub")
    import huggingface_hub

    try:
        snapshot = huggingface_hub.snapshot_download(
            hub_id["repo"], revision=hub_id["revision"], allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]
        )
    except Exception as error:  # The types depend on the HTTP library of the hub's version.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"there is no model folder {path}, and fetching it from the Hugging Face Hub failed: "
            f"{reason}"
        ) from error
    return Path(snapshot)
