"""Reads tensors from safetensors files and from `torch.save`'s, without running their code."""

import argparse
import json
import os
import pickle
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.models.integrity import checksum, first_nonfinite, verify_archive
from mbaops.models.legacy_file import read_legacy_file

#: The key in a safetensors file's metadata under which `save` records the checksum.
CHECKSUM = "mbaops_crc32"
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


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a file, checked against its checksum if `save` recorded one."""
    require("train", "safetensors")
    import safetensors.torch

    try:
        # Python reads the file, because safetensors refuses a path that is not UTF-8.
        weights = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    recorded = (read_header(path).get("__metadata__") or {}).get(CHECKSUM)
    if recorded and recorded != checksum(weights):
        raise InputError(f"{path} is damaged: its weights do not match their checksum")
    return weights


def read_header(path: Path) -> dict[str, Any]:
    """A safetensors file starts with the length of a JSON object that lists its tensors."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(length, path.stat().st_size)))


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
