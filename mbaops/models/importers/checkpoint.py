"""What the importers share: reading a foreign file safely, and fitting it to one of our models."""

import argparse
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mbaops.atomic import require_absent
from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.models.folder import CONFIG_FILE, WEIGHTS_FILE, read_safetensors
from mbaops.models.importers.legacy_file import read_legacy_file
from mbaops.models.integrity import first_difference, first_nonfinite, verify_archive

Preset = TypeVar("Preset")
Renames = Sequence[tuple[str, str]]

_BATCH_COUNT = "num_batches_tracked"
# The keys under which training checkpoints keep their weights. Averaged weights come first.
_WRAPPERS = ("state_dict_ema", "model_ema", "model_state", "state_dict", "model")


def read_checkpoint(file: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The state dict in a file, bare or inside a training checkpoint. Runs none of its code."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {file}")
    with path.open("rb") as stream:
        start = stream.read(9)
    # A safetensors file has eight bytes of length, and then JSON.
    content = read_safetensors(path) if start[8:] == b"{" else _unpickle(path)
    for key in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    values = content.values() if isinstance(content, dict) else ()
    if not values or not all(isinstance(value, Tensor) for value in values):
        raise InputError(f"{file} holds no state dict")
    if fault := first_nonfinite(content):
        raise InputError(f"{file} is damaged, or has diverged: {fault}")
    return {re.sub(r"^((module|_orig_mod)\.)+", "", str(key)): t for key, t in content.items()}


def size_of(weights: Mapping[str, Tensor], key: str, dim: int) -> int:
    """A dimension of a convolution's weight, from which an importer infers the architecture."""
    if key not in weights:
        raise InputError(f"the checkpoint does not fit: {key} is missing")
    if weights[key].ndim != 4:
        raise InputError(
            f"the checkpoint does not fit: {key} has shape {tuple(weights[key].shape)}"
        )
    return weights[key].shape[dim]


def fill(model: nn.Module, weights: Mapping[str, Tensor], renames: Renames) -> None:
    """Loads foreign `weights`. `renames` are substitutions that turn our keys into theirs, in turn.

    Translating in that direction lets an error name the key as the user's file has it.
    """
    state = model.state_dict()
    ours = {}
    for key in state:
        foreign = key
        for pattern, replacement in renames:
            foreign = re.sub(pattern, replacement, foreign)
        if foreign in weights or not key.endswith(_BATCH_COUNT):  # Old files have no such counts.
            ours[foreign] = key
    difference = first_difference(weights, {foreign: state[key] for foreign, key in ours.items()})
    if difference:
        raise InputError(f"the checkpoint does not fit: {difference}")
    model.load_state_dict(state | {key: weights[foreign] for foreign, key in ours.items()})


def check_unused(out: str | os.PathLike[str], overwrite: bool) -> None:
    require_absent(
        (Path(out).expanduser() / name for name in (CONFIG_FILE, WEIGHTS_FILE)), overwrite
    )


def look_up(presets: Mapping[str, Preset], name: str) -> Preset:
    if name not in presets:
        raise InputError(f"there is no preset {name!r}; choose from: {', '.join(presets)}")
    return presets[name]


def _unpickle(file: Path) -> Any:
    allowed = [*_numpy_scalars(), argparse.Namespace]
    try:
        with file.open("rb") as stream, torch.serialization.safe_globals(allowed):
            if not stream.peek(2).startswith(b"PK"):
                return read_legacy_file(stream)
            verify_archive(file)
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        fault = f"holds a Python object ({found[1]})" if found else "is not a file of plain weights"
        raise InputError(
            f"{file} {fault}, and reading it runs no code; save only the model's state_dict()"
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = str(error).partition("\n")[0]
        raise InputError(f"{file} is damaged or not a PyTorch checkpoint: {reason}") from error


def _numpy_scalars() -> list[Any]:
    """What unpickling a NumPy number needs, under the names of NumPy 1 and 2."""
    require("train", "numpy")
    import numpy as np

    core = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    scalar = import_module(f"{core}.multiarray").scalar
    names = [(scalar, f"numpy.{package}.multiarray.scalar") for package in ("core", "_core")]
    return [*names, np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8"))]
