"""The rows of bench/cpu.py that time our ONNX file against a stock export, both in ONNX Runtime."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import mbaops
from mbaops.benchmarks.harness import Result
from mbaops.benchmarks.runtimes import in_onnxruntime, stock_export
from mbaops.benchmarks.timing import time_in_turns
from mbaops.export.deployed import Deployed

SIZE, TARGET = (513, 513), 1.3
#: For each row, the backbone of DeepLabV3+ MBA and whether the file is made with `--winograd`.
EXPORTS = {
    "onnx/resnet50": ("resnet50", False),
    "onnx/resnet50-winograd": ("resnet50", True),
    "onnx/mobilenetv2_100": ("mobilenetv2_100", False),
}


def measure_export(name: str, cache: Path, alone: Callable[[], Any]) -> Result:
    """Both files are for one size, and go from an image's bytes to its logits and its mask."""
    backbone, winograd = EXPORTS[name]
    model = mbaops.create_model("deeplabv3plus_mba", 21, backbone=backbone)
    deployed = Deployed(model).eval()
    inputs = [deployed.example((1, *SIZE))]
    stock = in_onnxruntime(stock_export(deployed, inputs, cache), inputs)
    with tempfile.TemporaryDirectory() as folder:
        file = mbaops.export_onnx(model, Path(folder, "a.onnx"), size=SIZE, winograd=winograd).path
        ours = in_onnxruntime(file.read_bytes(), inputs)
    (actual,), (expected,) = ours(), stock()
    assert torch.dist(actual, expected) < 1e-4 * expected.norm(), f"{name} differs from stock"
    with alone():
        seconds = time_in_turns({"mbaops export": ours, "stock export": stock})
    times = ({side: 1e3 * value} for side, value in seconds.items())
    return Result(name, "forward", *times, floor=0, our_memory=0, eager_memory=0, target=TARGET)
