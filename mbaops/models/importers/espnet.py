"""The checkpoints of ESPNet's authors (github.com/sacmehta/ESPNet)."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from mbaops.errors import InputError
from mbaops.models import labels
from mbaops.models.config import Color, ModelConfig, Preprocessing, config_of
from mbaops.models.folder import save
from mbaops.models.importers.checkpoint import (
    check_unused,
    fill,
    look_up,
    size_of,
)
from mbaops.models.registry import create_model
from mbaops.models.weight_files import read_checkpoint


@dataclass(frozen=True)
class _Preset:
    mean: Sequence[float]
    std: Sequence[float]
    classes: Mapping[str, Color]
    ignore_index: int
    size: tuple[int, int] | None = None


_PRESETS = {
    "camvid": _Preset((110.331, 108.409, 105.034), (72.125, 72.688, 69.903), labels.CAMVID, 11),
    "cityscapes": _Preset(
        (72.392, 82.909, 73.158), (45.319, 46.153, 44.915), labels.CITYSCAPES, 255, (512, 1024)
    ),
}

_LAYERS = {
    "stem": "encoder.level1",
    "fuse2": "encoder.b1",
    "down4": "encoder.level2_0",
    "blocks4": "encoder.level2",
    "fuse4": "encoder.b2",
    "down8": "encoder.level3_0",
    "blocks8": "encoder.level3",
    "fuse8": "encoder.b3",
    "score8": "encoder.classifier.conv",
    "norm8": "br",
    "up8": "up_l3.0",
    "score4": "level3_C.conv",
    "merge4": "combine_l2_l3.0",
    "refine4": "combine_l2_l3.1",
    "up4.conv": "up_l2.0",
    "up4": "up_l2.1",
    "refine2": "conv",
}
_RENAMES = [
    (r"\.norm\.", ".bn."),
    (r"^(blocks\d\.\d+|refine4)\.(bn|act)\.", r"\1.bn.\2."),
    (r"\.reduce\.", ".c1.conv."),
    *((rf"\.arms\.{arm}\.", f".d{2**arm}.conv.") for arm in range(5)),
    *((rf"^{re.escape(ours)}\.", f"{theirs}.") for ours, theirs in _LAYERS.items()),
]


def import_espnet(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    preset: Literal["camvid", "cityscapes"] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    palette: Sequence[Color] = (),
    overwrite: bool = False,
) -> ModelConfig:
    """Writes the model folder `out` from an ESPNet checkpoint, and returns its config.

    Args:
        preset: the data set that the weights were trained on. It supplies the other three.
        mean: the training set's mean, as the authors' code has it: blue, green, red, of 255.
        std: its standard deviation, in the same form.
        class_names: one for each output, or one fewer if the last output means void.
        palette: a colour for each of `class_names`.
    """
    check_unused(out, overwrite)
    known = None if preset is None else look_up(_PRESETS, preset)
    if known is not None:
        mean, std = mean or known.mean, std or known.std
    if mean is None or std is None:
        raise InputError(
            "an ESPNet checkpoint does not record its preprocessing: "
            f"give a preset ({', '.join(_PRESETS)}), or the mean and std of its training set"
        )
    # The authors' input is (pixel - mean) / std / 255, which is (pixel / 255 - mean / 255) / std.
    preprocessing = Preprocessing(
        tuple(level / 255 for level in mean),  # type: ignore[arg-type]
        tuple(std),  # type: ignore[arg-type]
        "bgr",
        known.size if known else None,
    )

    weights = read_checkpoint(file)
    outputs = size_of(weights, "classifier.weight", 1)
    if known is not None and outputs != len(known.classes) + 1:
        raise InputError(
            f"the checkpoint does not fit the preset {preset}: classifier.weight has {outputs} "
            f"outputs, expected {len(known.classes) + 1}"
        )
    if class_names and len(class_names) not in (outputs, outputs - 1):
        raise InputError(f"{len(class_names)} class names for a checkpoint of {outputs} outputs")
    model = create_model(
        "espnet",
        outputs,
        p=_depth(weights, "encoder.level2"),
        q=_depth(weights, "encoder.level3"),
        decoder="camvid"
        if size_of(weights, "conv.conv.weight", 1) == outputs + 19
        else "cityscapes",
    )
    fill(model, weights, _RENAMES)

    config = replace(config_of(model), preprocessing=preprocessing)
    if known is not None:
        names, colors = tuple(known.classes), tuple(known.classes.values())
        config = replace(config, class_names=names, palette=colors, ignore_index=known.ignore_index)
    if class_names:
        config = replace(config, class_names=tuple(class_names), palette=tuple(palette))
    model.config = config
    save(model, out)
    return config


def _depth(weights: Mapping[str, Tensor], level: str) -> int:
    depth = 1
    while f"{level}.{depth}.c1.conv.weight" in weights:
        depth += 1
    return depth
