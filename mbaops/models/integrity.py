"""Checks that weights are undamaged, and that they belong to the network that they are put in."""

import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from mbaops import _compat
from mbaops.errors import InputError
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.nn.depthwise import DepthwiseConv2d

# These attributes of torch's layers do not change what a trained network computes.
_TRAINING_SETTINGS = ("momentum", "inplace")
_DROPOUTS = (nn.Dropout, nn.Dropout2d)


def first_difference(given: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Names the first key or shape by which two state dicts differ."""
    for key, tensor in expected.items():
        if key not in given:
            return f"{key} is missing"
        if given[key].shape != tensor.shape:
            return f"{key} has shape {tuple(given[key].shape)}, expected {tuple(tensor.shape)}"
    return next((f"{key} is not expected" for key in given if key not in expected), None)


def first_change(model: nn.Module, build: Callable[[], nn.Module]) -> str | None:
    """Names the first way, other than its weights' values, in which `model` is not as built."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                outline = build()
        except InputError:  # Some networks read a tensor's values while they are built.
            outline = build()
    difference = first_difference(model.state_dict(), outline.state_dict())
    return difference or _first_changed_layer(model, outline)


def _first_changed_layer(given: nn.Module, expected: nn.Module) -> str | None:
    """Names the first layer that was swapped, added, removed or given other settings."""
    ours, theirs = (dict(m.named_modules(remove_duplicate=False)) for m in (given, expected))
    for name, original in theirs.items():
        layer, label = ours.get(name), name or "the model"
        if layer is None:
            return f"{label} is missing"
        if _kind(layer) != _kind(original):
            return f"{label} is {type(layer).__name__}, expected {type(original).__name__}"
        for setting in () if _kind(layer) is nn.Identity else getattr(layer, "__constants__", ()):
            found, built = getattr(layer, setting, None), getattr(original, setting, None)
            if found != built and setting not in _TRAINING_SETTINGS:
                return f"{label} has {setting} {found}, expected {built}"
    return next((f"{name} is not expected" for name in ours if name not in theirs), None)


def first_nonfinite(weights: Mapping[str, Tensor]) -> str | None:
    """Names the first tensor that holds NaN or infinity."""
    broken = (key for key, tensor in weights.items() if not tensor.isfinite().all())
    return next((f"{key} holds NaN or infinity" for key in broken), None)


def checksum(weights: Mapping[str, Tensor]) -> str:
    """The CRC-32 of contiguous CPU tensors, in the order of their names."""
    value = 0
    for key in sorted(weights):
        value = zlib.crc32(weights[key].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def verify_archive(path: Path) -> None:
    """Raises if a file of `torch.save` fails its CRCs, which `torch.load` does not look at."""
    with zipfile.ZipFile(path) as archive:
        # Torch writes 0 if it was told not to compute them.
        for member in (member for member in archive.infolist() if member.CRC):
            archive.read(member)


def _kind(layer: nn.Module) -> object:
    """The same value for layers that compute the same in inference."""
    cls = getattr(type(layer), "unpatched_class", type(layer))
    if _compat.is_norm_act(cls):
        return "BatchNorm with an activation"
    if cls in (DenseConv2d, DepthwiseConv2d):
        return nn.Conv2d
    return nn.Identity if cls in _DROPOUTS else nn.BatchNorm2d if cls is nn.SyncBatchNorm else cls
