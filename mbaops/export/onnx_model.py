"""Tracing a model with its preprocessing, and checking the result in ONNX Runtime."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mbaops._compat import copy_module
from mbaops.atomic import require_absent, write_file
from mbaops.data.options import DataOptions
from mbaops.data.torch_datasets import Normalization, TorchData, as_source
from mbaops.errors import InputError, explain
from mbaops.evaluation.pairing import open_split
from mbaops.export.adaptive_pools import ExportablePools
from mbaops.export.deployed import Deployed
from mbaops.export.report import ExportReport, Int8Layers
from mbaops.export.trials import Trials
from mbaops.export.verification import (
    HALF_TOLERANCE,
    TOLERANCE,
    check_in_opencv,
    error_in_onnxruntime,
    known_answers,
)
from mbaops.extras import import_without_telemetry, require
from mbaops.inference.onnx_file import OnnxPredictor, metadata_of
from mbaops.models import as_network, load
from mbaops.nn._fused.exporting import exporting_forms
from mbaops.selection.backend import use_reference

OPSET = 18
LARGEST_FIXED_PIXELS = 4096 * 4096
FALLBACK_SIZE = (512, 512)

# Shapes are (batch, height, width). Tracing treats sizes of 1 and equal sizes as special, so the
# traced shape is large enough to avoid them in every feature map; the checked ones look for them.
_TRACED_SHAPE = (2, 641, 769)
_CHECKED_SHAPES = ((1, 128, 192), (2, 101, 67), (1, 1, 1))


def export_onnx(
    model: nn.Module | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    white_level: float | None = None,
    threshold: float | None = None,
    half: bool = False,
    int8: bool = False,
    winograd: bool = False,
    data: str | os.PathLike[str] | TorchData | None = None,
    options: DataOptions | None = None,
    normalized: Normalization = None,
    overwrite: bool = False,
    progress: bool = False,
) -> ExportReport:
    """Writes a model with its preprocessing to one ONNX file of standard operators.

    The file appears only after ONNX Runtime has reproduced PyTorch's logits in float32.

    Args:
        model: a model folder, a Hub id, or any module that returns logits, as for `Predictor`.
        out: the file to write. An existing one is replaced only with `overwrite`.
        size: fixes the input's height and width, which are dynamic if the network allows it.
        white_level: makes the input float32 from 0 to this value. Otherwise it is uint8, or for a
            model that was trained on deeper images, their stored values as float32.
        threshold: as for `Predictor`. It decides the output `mask`.
        half: stores and computes in float16.
        int8: quantises the layers that gain from it, with ranges from the train split of `data`.
        winograd: computes wide 3x3 convolutions with fewer multiplications. It needs `size`, and
            suits only a CPU that runs the file in float32.
        data: a data set, on whose val split the file is scored and timed beside float32.
        options: how `data` is read, as for `evaluate`. So is `normalized`.
    """
    require("export", "onnx", "onnxruntime", "onnxscript")
    import_without_telemetry("onnxruntime")
    out, options = Path(out), options or DataOptions()
    has_data = data is not None or options.images is not None
    if out.is_dir():
        raise InputError(f"{out} is a folder; --out names a file, such as {out / 'model.onnx'}")
    require_absent([out], overwrite)
    if half + int8 + winograd > 1:
        raise InputError("choose one of --half, --int8 and --winograd")
    if winograd and size is None:
        raise InputError("--winograd needs --size, since its tiles are laid out for one size")
    if int8 and not has_data:
        raise InputError("--int8 needs --data, the images on which it measures each layer's range")
    if size is not None:
        _check_size(size)
    deployed = _deployed(model, white_level, threshold)
    config = deployed.config
    source = as_source(data, normalized)
    val = open_split(config, source, "val", options, progress) if has_data else None

    precision = "float16" if half else "int8" if int8 else "float32"
    content, report = _in_float32(deployed, size, out, precision, winograd)
    contents = {"float32": content}
    trials = None if val is None else Trials(OnnxPredictor(content), val, progress)
    if half or int8:
        training = trials and trials.on_training_images(source, options)
        contents[precision], layers = _reduced(content, precision, deployed, report.size, training)
        report = replace(report, precision=precision, layers=layers)
    if trials:
        scored = f"{len(trials.samples)} {trials.split} images"
        measurements, notes = trials.measure(contents), trials.dataset.notes
        report = replace(report, measurements=measurements, scored=scored, notes=notes)
        if (loss := measurements["float32"].score - measurements[report.precision].score) > 0.01:
            warnings.warn(f"{report.precision} loses {100 * loss:.1f} points", stacklevel=2)
    try:
        write_file(out, contents[report.precision], follow=True)
    except OSError as failure:
        raise InputError(f"cannot write {explain(failure)}") from failure
    return report


def _check_size(size: Any) -> None:
    if not (np.shape(size) == (2,) and all(isinstance(side, Integral) for side in size)):
        raise InputError(f"size must be a height and a width in pixels, got {size!r}")
    if min(size) < 1 or size[0] * size[1] > LARGEST_FIXED_PIXELS:
        raise InputError(f"size must hold 1 to {LARGEST_FIXED_PIXELS:,} pixels, got {size}")


def _deployed(model: Any, white_level: float | None, threshold: float | None) -> Deployed:
    if white_level is not None and not 0 < white_level < math.inf:
        raise InputError(f"the white level must be positive, got {white_level}")
    is_path = isinstance(model, str | os.PathLike)
    network: Any = as_network(load(model)) if is_path else copy_module(as_network(model))
    if white_level:
        preprocessing = replace(network.config.preprocessing, value_range=(0, white_level))
        network.config = replace(network.config, preprocessing=preprocessing)
    return Deployed(network.to("cpu", torch.float32), threshold).eval().requires_grad_(False)


def _in_float32(
    deployed: Deployed, size: tuple[int, int] | None, out: Path, precision: str, winograd: bool
) -> tuple[bytes, ExportReport]:
    """The file before it is reduced to `precision`."""
    from mbaops.export.shortcuts import rules_for

    config, reason, rules = deployed.config, None, rules_for(precision, winograd)
    try:
        content, error = _convert(deployed, size, rules)
    except _ExportFailure as failure:
        if size is not None:
            raise
        size, reason = config.preprocessing.size or FALLBACK_SIZE, failure.reason
        content, error = _convert(deployed, size, rules)
    facts = size, error, reason, deployed.value_range, config.in_channels
    return content, ExportReport(out, deployed.outputs, *facts)


def _reduced(
    content: bytes,
    precision: str,
    deployed: Deployed,
    size: tuple[int, int] | None,
    training: Trials | None,
) -> tuple[bytes, Int8Layers | None]:
    """The float32 file `content` in float16 or int8, checked at the sizes that it was."""
    import onnx

    from mbaops.export.half import to_half
    from mbaops.export.int8 import to_int8

    try:
        with _quiet():
            proto, layers = onnx.load_from_string(content), None
            answers = known_answers(deployed, _checked_shapes(size))
            if training and precision == "int8":
                proto, layers = to_int8(proto, training)
            else:
                proto = to_half(proto, training.inputs() if training else [answers[0][0]])
        reduced = proto.SerializeToString()
        onnx.checker.check_model(reduced)
        error = error_in_onnxruntime(reduced, answers)
    except (InputError, MemoryError):
        raise
    except Exception as failure:  # The tools and the runtime share no error type.
        raise _ExportFailure(f"in {precision}, {failure}") from failure
    # The ranges of int8 are those of the user's images, which random ones exceed.
    tolerance = HALF_TOLERANCE if precision == "float16" else math.inf
    if not error <= tolerance:
        raise _ExportFailure(f"in {precision}, it differs from PyTorch by a relative {error:.1e}")
    check_in_opencv(reduced, answers, tolerance)
    return reduced, layers


def _checked_shapes(size: tuple[int, int] | None) -> Sequence[tuple[int, int, int]]:
    return [(1, *size)] if size else _CHECKED_SHAPES


class _ExportFailure(InputError):
    def __init__(self, reason: str) -> None:
        self.reason = reason.strip().partition("\n")[0]
        super().__init__(f"this model cannot be exported to ONNX: {self.reason}")


def _convert(deployed: Deployed, size: tuple[int, int] | None, rules: Any) -> tuple[bytes, float]:
    """The checked ONNX file, and its largest error."""
    try:
        with _quiet(), use_reference():
            content = _serialize(_trace(deployed, size), deployed, rules)
        answers = known_answers(deployed, _checked_shapes(size))
        error = error_in_onnxruntime(content, answers)
    except Exception as failure:  # The tracer, the converter and the runtime share no error type.
        raise _ExportFailure(str(failure.__cause__ or failure)) from failure
    if not error <= TOLERANCE:
        raise _ExportFailure(f"ONNX Runtime differs from PyTorch by a relative {error:.1e}")
    check_in_opencv(content, answers, TOLERANCE)
    return content, error


def _trace(deployed: Deployed, size: tuple[int, int] | None) -> Any:
    from onnxscript import optimizer

    from mbaops.export.portable import TRANSLATIONS

    axes = {0: "batch"} if size else {0: "batch", 1: "height", 2: "width"}
    example = deployed.example(_TRACED_SHAPE if size is None else (2, *size))
    dynamic = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
    with ExportablePools(), exporting_forms():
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
        optimize=False,
    )
    assert converted is not None
    # The forms derive weights of any size, and the quantiser needs each as a constant.
    optimizer.optimize(converted.model, input_size_limit=sys.maxsize)
    return converted.model_proto


def _serialize(proto: Any, deployed: Deployed, rules: Any) -> bytes:
    import onnx

    from mbaops.export.equal_sizes import state_equal_sizes
    from mbaops.export.nodes import replace_nodes
    from mbaops.export.portable import pad_partial_windows

    graph = proto.graph
    custom = sorted({f"{node.domain}::{node.op_type}" for node in graph.node if node.domain})
    if custom:
        raise ValueError(f"it needs operators outside the standard: {', '.join(custom)}")
    pad_partial_windows(graph)
    for op_type, rule in rules:
        replace_nodes(graph, op_type, rule)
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
    onnx.helper.set_model_props(proto, metadata_of(deployed.config, deployed.threshold))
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
