"""Tracing a model with its preprocessing, and checking the result in ONNX Runtime."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.atomic import atomic_write, require_absent
from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.inference.preprocessing import preprocess
from mbaops.models import config_of, load
from mbaops.selection.backend import use_reference

OPSET = 18
TOLERANCE = 1e-3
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

    def __str__(self) -> str:
        height, width = self.size or ("height", "width")
        sizes = "Height and width are dynamic."
        if self.size is not None:
            sizes = f"The size is fixed at height {height} and width {width}."
        if self.reason is not None:
            sizes += f" Choose another with --size. No dynamic size was possible: {self.reason}"
        return (
            f"Wrote {self.path}\n"
            f"Input: image, RGB uint8 (batch, {height}, {width}, 3). "
            f"Outputs: {' and '.join(self.outputs)}.\n{sizes}\n"
            f"ONNX Runtime agrees with PyTorch to a relative error of {self.error:.1e}."
        )


class _Deployed(nn.Module):
    """The exported function: from pixels to logits at the image's size, and the prediction."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.config = model, config_of(model)
        self.outputs = (
            "logits",
            "probabilities" if self.config.task == "classification" else "mask",
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        logits = self.model(preprocess(image.permute(0, 3, 1, 2), config.preprocessing))
        if config.task == "classification":
            return logits, logits[:, : config.num_classes].softmax(1)
        if config.preprocessing.size is not None:
            logits = F.interpolate(logits, image.shape[1:3], mode="bilinear")
        if config.task == "multilabel":
            return logits, logits[:, : config.num_classes] > 0
        mask = logits.argmax(1)
        if config.void_id is not None:
            mask = mask.masked_fill(mask >= config.num_classes, config.void_id)
        return logits, mask


def export_onnx(
    model: nn.Module | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Writes `model` (a folder, a Hub id or an mbaops model) to one ONNX file of standard ops.

    Height and width are dynamic unless `size` fixes them or the network cannot be traced that way.
    The file appears only after ONNX Runtime has reproduced PyTorch's logits from it.
    """
    require("export", "onnx", "onnxruntime", "onnxscript")
    out = Path(out)
    if out.is_dir():
        raise InputError(f"{out} is a folder; --out names a file, such as {out / 'model.onnx'}")
    require_absent([out], overwrite)
    if size is not None and (min(size) < 1 or size[0] * size[1] > LARGEST_FIXED_PIXELS):
        raise InputError(f"size must hold 1 to {LARGEST_FIXED_PIXELS:,} pixels, got {size}")
    model = copy.deepcopy(model) if isinstance(model, nn.Module) else load(model)
    deployed = _Deployed(model.to("cpu", torch.float32)).eval().requires_grad_(False)

    reason = None
    try:
        content, error = _convert(deployed, size)
    except _ExportFailure as failure:
        if size is not None:
            raise
        size, reason = deployed.config.preprocessing.size or FALLBACK_SIZE, failure.reason
        content, error = _convert(deployed, size)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as draft:
            draft.write_bytes(content)
    except OSError as failure:
        raise InputError(f"cannot write {out}: {failure}") from failure
    return ExportReport(out, deployed.outputs, size, error, reason)


class _ExportFailure(InputError):
    def __init__(self, reason: str) -> None:
        self.reason = reason.strip().partition("\n")[0]
        super().__init__(f"this model cannot be exported to ONNX: {self.reason}")


def _convert(deployed: _Deployed, size: tuple[int, int] | None) -> tuple[bytes, float]:
    """The checked ONNX file, and its largest error."""
    try:
        with _quiet(), use_reference():
            content = _serialize(_trace(deployed, size), deployed)
        error = _largest_error(content, deployed, [(1, *size)] if size else _CHECKED_SHAPES)
    except Exception as failure:  # The tracer, the converter and the runtime share no error type.
        raise _ExportFailure(str(failure.__cause__ or failure)) from failure
    if not error <= TOLERANCE:
        raise _ExportFailure(f"ONNX Runtime differs from PyTorch by a relative {error:.1e}")
    return content, error


def _trace(deployed: _Deployed, size: tuple[int, int] | None) -> Any:
    shape = _TRACED_SHAPE if size is None else (2, *size)
    axes = {0: "batch"} if size else {0: "batch", 1: "height", 2: "width"}
    example = torch.zeros(*shape, 3, dtype=torch.uint8)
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
    )
    assert converted is not None
    return converted.model_proto


def _serialize(proto: Any, deployed: _Deployed) -> bytes:
    import onnx

    graph = proto.graph
    custom = sorted({f"{node.domain}::{node.op_type}" for node in graph.node if node.domain})
    if custom:
        raise ValueError(f"it needs operators outside the standard: {', '.join(custom)}")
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
        "class_names": json.dumps(config.class_names, ensure_ascii=False),
        "palette": json.dumps(config.palette),
        "ignore_index": json.dumps(config.ignore_index),
    }
    onnx.helper.set_model_props(proto, facts)
    content = proto.SerializeToString()
    onnx.checker.check_model(content)
    return content


@torch.no_grad()
def _largest_error(content: bytes, deployed: _Deployed, shapes: Any) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    generator = torch.Generator().manual_seed(0)
    errors = []
    for shape in shapes:
        image = torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=generator)
        expected = deployed(image)[0].double()
        actual = torch.from_numpy(session.run(None, {"image": image.numpy()})[0])
        if actual.shape != expected.shape:
            raise ValueError(f"logits of shape {tuple(actual.shape)} for an image of {shape}")
        errors.append((actual - expected).norm() / expected.norm().clamp_min(1e-30))
    return torch.stack(errors).max().item()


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
