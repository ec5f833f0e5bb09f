"""What the importers share: fitting foreign weights to one of our models."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from mbaops.atomic import require_absent
from mbaops.errors import InputError
from mbaops.models.folder import CONFIG_FILE, WEIGHTS_FILE
from mbaops.models.integrity import first_difference

Preset = TypeVar("Preset")
Renames = Sequence[tuple[str, str]]

_BATCH_COUNT = "num_batches_tracked"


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
