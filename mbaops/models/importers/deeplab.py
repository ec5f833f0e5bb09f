"""DeepLabV3+ checkpoints of github.com/VainF/DeepLabV3Plus-Pytorch, on ResNet-50 or ResNet-101."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mbaops.errors import InputError
from mbaops.models import labels
from mbaops.models.config import Color, ModelConfig, config_of
from mbaops.models.folder import save
from mbaops.models.importers.checkpoint import (
    check_unused,
    fill,
    look_up,
    size_of,
)
from mbaops.models.registry import create_model
from mbaops.models.weight_files import read_checkpoint

_PRESETS = {"voc": labels.VOC, "cityscapes": labels.CITYSCAPES}

_RENAMES = [
    (r"^pyramid\.branches\.4\.project\.conv\.", "classifier.aspp.convs.4.1."),
    (r"^pyramid\.branches\.4\.project\.norm\.", "classifier.aspp.convs.4.2."),
    (r"\.conv\.", ".0."),
    (r"\.norm\.", ".1."),
    (r"^classifier\.(weight|bias)$", r"classifier.classifier.3.\1"),
    (r"^decoder\.", "classifier.classifier."),
    (r"^skip\.", "classifier.project."),
    (r"^pyramid\.branches\.", "classifier.aspp.convs."),
    (r"^pyramid\.aggregator\.", "classifier.aspp.project."),
]


def import_deeplabv3plus(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    preset: Literal["voc", "cityscapes"] | None = None,
    class_names: Sequence[str] | None = None,
    palette: Sequence[Color] = (),
    output_stride: int | None = None,
    overwrite: bool = False,
) -> ModelConfig:
    """Writes the model folder `out` from a checkpoint in VainF's format, and returns its config.

    Args:
        preset: the data set that supplies class names and colours.
        class_names: one for each output. With neither, the classes are numbered.
        palette: a colour for each of `class_names`.
        output_stride: 8 or 16, as in training. The weights do not show it, so by default it is
            taken from a file name such as `best_deeplabv3plus_resnet50_voc_os16.pth`.
    """
    check_unused(out, overwrite)
    classes = {} if preset is None else look_up(_PRESETS, preset)
    weights = read_checkpoint(file)
    outputs = size_of(weights, "classifier.classifier.3.weight", 0)
    names = tuple(class_names or classes)
    if names and len(names) != outputs:
        raise InputError(f"{len(names)} class names for a checkpoint of {outputs} outputs")

    model = create_model(
        "deeplabv3plus",
        outputs,
        backbone="resnet101" if "backbone.layer3.22.conv1.weight" in weights else "resnet50",
        output_stride=_stride_in_name(Path(file)) if output_stride is None else output_stride,
    )
    fill(model, weights, _RENAMES)
    palette = tuple(palette if class_names else classes.values())
    config = replace(config_of(model), class_names=names, palette=palette)
    model.config = config
    save(model, out)
    return config


def _stride_in_name(file: Path) -> int:
    found = re.search(r"_os(8|16)(?!\d)", file.stem)
    if found is None:
        raise InputError(
            f"{file.name} does not say its output stride, and its weights fit either one. Pass "
            "--output-stride 16, which is VainF's default, or 8 if it was trained with that"
        )
    return int(found[1])
