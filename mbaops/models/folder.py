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
from mbaops.models.config import ModelConfig, set_config
from mbaops.models.custom import adapted, as_network, build_module, is_custom_name, unwrapped
from mbaops.models.integrity import checksum, first_change, first_difference, first_nonfinite
from mbaops.models.network import Network
from mbaops.models.registry import check_options, create_model
from mbaops.models.weight_files import CHECKSUM, read_header, read_safetensors

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_HUB_ID = re.compile(
    r"(?P<scheme>hf://)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?"
)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes any module that returns logits to `folder`, with its config.

    A module without a config gets the one that `as_network` finds, and `load` needs it again.
    An earlier mbaops model in the folder is replaced, but only once the new one is on the disk.
    """
    require("train", "safetensors")
    import safetensors.torch

    model = as_network(model)
    config, folder = model.config, Path(folder).expanduser()
    state = model.state_dict()
    if other := next((key for key in state if not isinstance(state[key], Tensor)), None):
        raise InputError(f"a model folder holds only tensors, and {other} is not one")
    weights = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in state.items()
    }
    if not config.is_custom:
        _require_rebuildable(model)
    if fault := first_nonfinite(weights):
        raise InputError(f"not saving a model that has diverged: {fault}")

    previous = _replaced_config(folder)
    if previous is None:
        _protect_other_weights(folder / WEIGHTS_FILE, weights)
    text, metadata = _render(config), {"format": "pt", CHECKSUM: checksum(weights)}
    with atomic_write(folder / CONFIG_FILE) as config_draft:
        config_draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        with atomic_write(folder / WEIGHTS_FILE) as weights_draft:
            weights_draft.write_bytes(safetensors.torch.save(weights, metadata))
            if previous not in (None, config):
                # A crash between the two renames must not leave new weights under old names.
                (folder / CONFIG_FILE).unlink()


def load(
    folder_or_hub_id: str | os.PathLike[str], model: nn.Module | str | None = None
) -> nn.Module:
    """The model in a folder, or in the Hub repository "hf://owner/name[@revision]", in eval mode.

    The model is on the CPU, in float32. Loading a folder downloads nothing, and runs no code that
    the folder names. So a network of your own is given as `model`: a module, which is filled and
    returned with the folder's config attached, or the "package.module:function" that builds one.
    """
    folder = locate(folder_or_hub_id, [CONFIG_FILE, WEIGHTS_FILE])
    config, weights = read_config(folder), read_safetensors(folder / WEIGHTS_FILE)
    try:
        filled = _filled(config, weights, model)
    except InputError as error:
        raise InputError(f"cannot load {folder}: {error}") from error
    return model.eval() if isinstance(model, nn.Module) else filled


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


def assemble(
    config: ModelConfig, weights: Mapping[str, Tensor], model: nn.Module | str | None = None
) -> Network:
    """The network that `config` describes, holding `weights`. `model` is as in `load`."""
    return adapted(_filled(config, weights, model), config)


def _filled(
    config: ModelConfig, weights: Mapping[str, Tensor], model: nn.Module | str | None
) -> nn.Module:
    name = config.architecture
    if isinstance(model, nn.Module):
        model, name = unwrapped(model), f"this {type(model).__name__}"
    elif model is None or (model == name and not is_custom_name(name)):
        model = _build(config)
    elif isinstance(model, str):
        options, name = config.options if config.is_custom else {}, model
        with torch.random.fork_rng(devices=[]):
            model = build_module(model, config.num_outputs, config.in_channels, options)
    else:
        raise InputError(f"model is a module or a package.module:function, got {model!r:.80}")
    # A lazy layer takes its shape from the weights.
    expected = {
        key: weights.get(key, tensor) if nn.parameter.is_lazy(tensor) else tensor
        for key, tensor in model.state_dict().items()
    }
    if difference := first_difference(weights, expected):
        raise InputError(f"the weights do not fit {name}: {difference}")
    if fault := first_nonfinite(weights):
        raise InputError(f"the weights are damaged, or have diverged: {fault}")
    model.load_state_dict(dict(weights))
    set_config(model, config)
    return model.eval()


def _build(config: ModelConfig) -> Network:
    # An option named as one of create_model's own arguments would be taken for it.
    check_options(config.architecture, config.options)
    with torch.random.fork_rng(devices=[]):
        return create_model(
            config.architecture, config.num_outputs, config.in_channels, **config.options
        )


def change_of_layers(model: Network) -> str | None:
    """How one of our networks differs from what its config builds, if it does."""
    return first_change(model, lambda: _build(model.config))


def _require_rebuildable(model: Network) -> None:
    if difference := change_of_layers(model):
        raise InputError(
            f"this model could not be loaded again as {model.config.architecture}: {difference}. "
            "Save it before freezing it or changing its layers. To keep changed layers, first "
            "`del model.config`, and later pass such a module to load(folder, model=...)"
        )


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
        if set(read_header(path)) - {"__metadata__"} == set(weights):
            return
    raise InputError(f"not overwriting {path}, which is not this model's; save to another folder")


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


def locate(source: str | os.PathLike[str], files: list[str], bare_id_is_hub: bool = False) -> Path:
    """The folder `source`, or one that holds the `files` of that repository on the Hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file; give the model folder, which holds {CONFIG_FILE}")
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id is None or (not hub_id["scheme"] and Path(hub_id["owner"]).exists()):
        raise InputError(f"there is no model folder {source}")
    # A bare "run/model" is a path that does not exist here, and never a stranger's repository.
    if not (hub_id["scheme"] or hub_id["revision"] or bare_id_is_hub):
        raise InputError(
            f"there is no model folder {source} in {Path.cwd()}; "
            f"for the Hugging Face Hub's repository of that name, write hf://{source}"
        )

    require("train", "huggingface_hub")
    import huggingface_hub

    try:
        snapshot = huggingface_hub.snapshot_download(
            hub_id["repo"], revision=hub_id["revision"], allow_patterns=files
        )
    except Exception as error:  # The types depend on the HTTP library of the hub's version.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot fetch {source} from the Hugging Face Hub: {reason}") from error
    return Path(snapshot)
