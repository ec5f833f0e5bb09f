"""Tracing a model with its preprocessing, and checking the result in ONNX Runtime."""

import copy
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mbaops.atomic import require_absent, write_file
from mbaops.errors import InputError, explain, readable
from mbaops.export.deployed import Deployed
from mbaops.export.verification import (
    TOLERANCE,
    error_in_onnxruntime,
    fault_in_opencv,
    known_answers,
)
from mbaops.extras import import_without_telemetry, require
from mbaops.models import config_of, load
from mbaops.selection.backend import use_reference

OPSET = 18
LARGEST_FIXED_PIXELS = 4096 * 4096
FALLBACK_SIZE = (512, 512)

# Shapes are (batch, height, width). Tracing treats sizes of 1 and equal sizes as special, so the
# traced shape is large enough to avoid them in every feature map; the checked ones look for them.
_TRACED_SHAPE = (2, 641, 769)
_CHECKED_SHAPES = ((1, 128, 192), (2, 101, 67), (1, 1, 1))


@dataclass(frozen=True)
class ExportReport:
    """`size` is None where height and width are dynamic; `reason` says why it had to be fixed."""

    path: Path
    outputs: tuple[str, str]
    size: tuple[int, int] | None
    error: float
    reason: str | None = None
    value_range: tuple[Any, ...] | None = None
    in_channels: int = 3

    def __str__(self) -> str:
        height, width = self.size or ("height", "width")
        sizes = "Height and width are dynamic."
        if self.size is not None:
            sizes = f"The size is fixed at height {height} and width {width}."
        if self.reason is not None:
            sizes += f" Choose another with --size. No dynamic size was possible: {self.reason}"
        values = "RGB " * (self.in_channels == 3) + "uint8"
        if self.value_range is not None:
            ranges = ", ".join(f"{a:g} to {b:g}" for a, b in np.reshape(self.value_range, (-1, 2)))
            values = values.replace("uint8", f"float32 as stored, from {ranges}")
        return (
            f"Wrote {self.path}\n"
            f"Input: image, {values} (batch, {height}, {width}, {self.in_channels}). "
            f"Outputs: {' and '.join(self.outputs)}.\n{sizes}\n"
            f"ONNX Runtime agrees with PyTorch to a relative error of {self.error:.1e}."
        )


def export_onnx(
    model: nn.Module | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    white_level: float | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Writes `model` (a folder, a Hub id or an mbaops model) to one ONNX file of standard ops.

    Height and width are dynamic unless `size` fixes them or the network cannot be traced that way.
    The input is uint8, except for a model that was trained on deeper images, which takes their
    stored values as float32. `white_level` makes it take float32 from 0 to that value.
    The file appears only after ONNX Runtime has reproduced PyTorch's logits from it.
    """
    require("export", "onnx", "onnxruntime", "onnxscript")
    import_without_telemetry("onnxruntime")
    out = Path(out)
    if out.is_dir():
        raise InputError(f"{out} is a folder; --out names a file, such as {out / 'model.onnx'}")
    require_absent([out], overwrite)
    if size is not None and (min(size) < 1 or size[0] * size[1] > LARGEST_FIXED_PIXELS):
        raise InputError(f"size must hold 1 to {LARGEST_FIXED_PIXELS:,} pixels, got {size}")
    if white_level is not None and not 0 < white_level < math.inf:
        raise InputError(f"the white level must be positive, got {white_level}")
    model = copy.deepcopy(model) if isinstance(model, nn.Module) else load(model)
    value_range = (0, white_level) if white_level else config_of(model).preprocessing.value_range
    deployed = Deployed(model.to("cpu", torch.float32), value_range).eval().requires_grad_(False)

    reason = None
    try:
        content, error = _convert(deployed, size)
    except _ExportFailure as failure:
        if size is not None:
            raise
        size, reason = deployed.config.preprocessing.size or FALLBACK_SIZE, failure.reason
        content, error = _convert(deployed, size)
    try:
        write_file(out, content, follow=True)
    except OSError as failure:
        raise InputError(f"cannot write {explain(failure)}") from failure
    return ExportReport(
        out, deployed.outputs, size, error, reason, value_range, deployed.config.in_channels
    )


class _ExportFailure(InputError):
    def __init__(self, reason: str) -> None:
        self.reason = reason.strip().partition("\n")[0]
        super().__init__(f"this model cannot be exported to ONNX: {self.reason}")


def _convert(deployed: Deployed, size: tuple[int, int] | None) -> tuple[bytes, float]:
    """The checked ONNX file, and its largest error."""
    try:
        with _quiet(), use_reference():
            content = _serialize(_trace(deployed, size), deployed)
        answers = known_answers(deployed, [(1, *size)] if size else _CHECKED_SHAPES)
        error = error_in_onnxruntime(content, answers)
    except Exception as failure:  # The tracer, the converter and the runtime share no error type.
        raise _ExportFailure(str(failure.__cause__ or failure)) from failure
    if not error <= TOLERANCE:
        raise _ExportFailure(f"ONNX Runtime differs from PyTorch by a relative {error:.1e}")
    if fault := fault_in_opencv(content, answers):
        warnings.warn(f"OpenCV's DNN module {fault}; use ONNX Runtime", stacklevel=3)
    return content, error


def _trace(deployed: Deployed, size: tuple[int, int] | None) -> Any:
    from mbaops.export.portable import TRANSLATIONS

    axes = {0: "batch"} if size else {0: "batch", 1: "height", 2: "width"}
    example = deployed.example(_TRACED_SHAPE if size is None else (2, *size))
    dynamic = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
    program = torch.export.export(deployed, (example,), dynamic_shapes=dynamic, strict=False)
    converted = torch.onnx.export(
        program,
        input_names=["image"],
        output_names=deployed.outputs,
        dynamic_shapes=(axes,),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
        custom_translation_table=TRANSLATIONS,
    )
    assert converted is not None
    return converted.model_proto


def _serialize(proto: Any, deployed: Deployed) -> bytes:
    import onnx

    from mbaops.export.equal_sizes import state_equal_sizes
    from mbaops.export.portable import pad_partial_windows

    graph = proto.graph
    custom = sorted({f"{node.domain}::{node.op_type}" for node in graph.node if node.domain})
    if custom:
        raise ValueError(f"it needs operators outside the standard: {', '.join(custom)}")
    pad_partial_windows(graph)
    state_equal_sizes(proto)
    # The tracer's notes hold stack traces, and with them paths of the machine that exported.
    for part in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        del part.metadata_props[:]
    config = deployed.config
    facts = {
        "architecture": config.architecture,
        "task": config.task,
        "class_names": json.dumps(list(map(readable, config.class_names)), ensure_ascii=False),
        "palette": json.dumps(config.palette),
        "ignore_index": json.dumps(config.ignore_index),
        "value_range": json.dumps(deployed.value_range),
    }
    onnx.helper.set_model_props(proto, facts)
    content = proto.SerializeToString()
    onnx.checker.check_model(content)
    return content


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the tracer's notices, none of which a user can act on."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
