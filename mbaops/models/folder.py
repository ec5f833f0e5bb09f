"""Model folders: config.json beside model.safetensors, on disk or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.atomic import atomic_write
from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.models.config import ModelConfig, config_of
from mbaops.models.integrity import checksum, first_changed_layer, first_difference, first_nonfinite
from mbaops.models.registry import check_options, create_model

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_CHECKSUM = "mbaops_crc32"
_HUB_ID = re.compile(
    r"(?P<scheme>hf://)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?"
)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `create_model` or `load` to `folder`, with its `config`.

    An earlier mbaops model in the folder is replaced, but only once the new one is on the disk.
    """
    require("train", "safetensors")
    import safetensors.torch

    model = _unwrapped(model)
    config, folder = config_of(model), Path(folder).expanduser()
    weights = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in model.state_dict().items()
    }
    with torch.device("meta"):
        outline = _build(config)
    difference = first_difference(weights, outline.state_dict())
    if difference := difference or first_changed_layer(model, outline):
        raise InputError(
            f"this model could not be loaded again as {config.architecture}: {difference}. "
            "Save it before freezing it or changing its layers."
        )
    if fault := first_nonfinite(weights):
        raise InputError(f"not saving a model that has diverged: {fault}")

    previous = _replaced_config(folder)
    if previous is None:
        _protect_other_weights(folder / WEIGHTS_FILE, weights)
    text, metadata = _render(config), {"format": "pt", _CHECKSUM: checksum(weights)}
    with atomic_write(folder / CONFIG_FILE) as config_draft:
        config_draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        with atomic_write(folder / WEIGHTS_FILE) as weights_draft:
            weights_draft.write_bytes(safetensors.torch.save(weights, metadata))
            if previous not in (None, config):
                # A crash between the two renames must not leave new weights under old names.
                (folder / CONFIG_FILE).unlink()


def load(folder_or_hub_id: str | os.PathLike[str]) -> nn.Module:
    """The model in a folder, or in the Hub repository "hf://owner/name[@revision]", in eval mode.

    The model is on the CPU, in float32. Loading a folder downloads nothing.
    """
    folder = _locate(folder_or_hub_id)
    config, weights = read_config(folder), read_safetensors(folder / WEIGHTS_FILE)
    try:
        return assemble(config, weights)
    except InputError as error:
        raise InputError(f"cannot load {folder}: {error}") from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a file, checked against its checksum if `save` recorded one."""
    require("train", "safetensors")
    import safetensors.torch

    try:
        # Python reads the file, because safetensors refuses a path that is not UTF-8.
        weights = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    recorded = (_header(path).get("__metadata__") or {}).get(_CHECKSUM)
    if recorded and recorded != checksum(weights):
        raise InputError(f"{path} is damaged: its weights do not match their checksum")
    return weights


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
    if fault := first_nonfinite(weights):
        raise InputError(f"the weights are damaged, or have diverged: {fault}")
    model.load_state_dict(weights)
    return model.eval()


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
    if not path.exists():
        return
    with suppress(ValueError, TypeError):
        if set(_header(path)) - {"__metadata__"} == set(weights):
            return
    raise InputError(f"not overwriting {path}, which is not this model's; save to another folder")


def _header(path: Path) -> dict[str, Any]:
    """A safetensors file starts with the length of a JSON object that lists its tensors."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(length, path.stat().st_size)))


def _render(config: ModelConfig) -> str:
    """JSON with one key a line."""
    try:
        lines = [
            f'  "{key}": {json.dumps(value, ensure_ascii=False)}'
            for key, value in config.to_json().items()
        ]
    except TypeError as error:
        raise InputError(f"a model's metadata must be JSON: {error}") from error
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file; give the model folder, which holds {CONFIG_FILE}")
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id is None or (not hub_id["scheme"] and Path(hub_id["owner"]).exists()):
        raise InputError(f"there is no model folder {source}")
    # A bare "run/model" is a path that does not exist here, and never a stranger's repository.
    if not (hub_id["scheme"] or hub_id["revision"]):
        raise InputError(
            f"there is no model folder {source} in {Path.cwd()}; "
            f"for the Hugging Face Hub's repository of that name, write hf://{source}"
        )

    require("train", "huggingface_hub")
    import huggingface_hub

    try:
        snapshot = huggingface_hub.snapshot_download(
            hub_id["repo"], revision=hub_id["revision"], allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]
        )
    except Exception as error:  # The types depend on the HTTP library of the hub's version.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot fetch {source} from the Hugging Face Hub: {reason}") from error
    return Path(snapshot)
