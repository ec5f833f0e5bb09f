"""The checks of gpu.py that train whole networks: in a plain loop, and through the commands."""

import copy
import io
import json
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import mbaops
from mbaops import cli
from mbaops.training.demo import write_shapes

Row = dict[str, Any]


def _options(name: str) -> dict[str, str]:
    return {"backbone": "resnet18"} if name.startswith("deeplab") else {}


def train_beside_stock(name: str, dtype: torch.dtype, device: str, steps: int, size: int) -> Row:
    """Trains two copies of a model on the same batch, one fused and one on stock PyTorch."""
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(4, 3, 8, 8), size).to(device)
    labels, start = images.argmax(1), mbaops.create_model(name, 3, **_options(name)).to(device)
    for layer in start.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0  # the two copies would draw different masks
    losses: dict[str, list[float]] = {"fused": [], "reference": []}
    for path, history in losses.items():
        model = copy.deepcopy(start)
        optimiser = torch.optim.Adam(model.parameters(), 1e-4)
        with mbaops.use_reference() if path == "reference" else nullcontext():
            for _ in range(steps):
                with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    loss = mbaops.ops.upsample_cross_entropy(model.logits(images), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                history.append(loss.item())
    fused, reference = losses.values()
    gap = max(abs(a - b) for a, b in zip(fused, reference, strict=True)) / reference[0]
    line = f"loss {fused[0]:.3f} to {fused[-1]:.3f}; reference {reference[-1]:.3f}; gap {gap:.1%}"
    return {"line": line, "failed": not (gap < 0.1 and fused[-1] < fused[0]), **losses}


def _command(*arguments: object) -> str:
    with redirect_stdout(io.StringIO()) as printed:
        code = cli.main([str(argument) for argument in arguments])
    if code:
        raise RuntimeError(f"mbaops {arguments[0]} exited with {code}: {printed.getvalue()}")
    return printed.getvalue()


def run_commands(name: str, precision: str, device: str, steps: int) -> Row:
    """Runs `train`, `eval` and `predict`, and holds the device's results to the CPU's."""
    half = "float16" if precision == "fp16" else "bfloat16"
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "data"), Path(folder, "run")
        write_shapes(data, {"train": 64, "val": 8})
        settings = {"model": name, "steps": steps, "precision": precision, **_options(name)}
        settings["pretrained"] = "false"  # there may be no network
        flags = [f"--{key}={value}" for key, value in settings.items()]
        _command("train", "--data", data, "--out", run, "--accelerator", device, *flags)
        scores, masks = [], []
        for i, (where, dtype) in enumerate(
            [("cpu", "float32"), (device, "float32"), (device, half)]
        ):
            model, out = [run / "last", "--device", where, "--dtype", dtype], run / str(i)
            scores.append(json.loads(_command("eval", *model, "--data", data, "--json"))["miou"])
            _command("predict", model[0], data / "images" / "val", *model[1:], "--out", out)
            masks.append(np.stack([Image.open(p) for p in sorted((out / "masks").iterdir())]))
    agreement = min(float((mask == masks[0]).mean()) for mask in masks)
    return {
        "line": f"mIoU on the CPU, in float32 and in {half}: {[round(s, 3) for s in scores]}; "
        f"{agreement:.2%} of the pixels agree",
        "failed": not (agreement > 0.97 and max(scores) - min(scores) < 0.03),
    }
