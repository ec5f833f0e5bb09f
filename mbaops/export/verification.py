"""Comparing an ONNX file's logits with PyTorch's."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import torch

from mbaops.export.deployed import Deployed
from mbaops.inference.onnx_file import open_session

TOLERANCE = 1e-3
HALF_TOLERANCE = 5e-2
# OpenCV crashes on some graphs, so it gets a process. It replaces each file of images by logits.
_OPENCV_SCRIPT = """
import sys, cv2, numpy
network = cv2.dnn.readNetFromONNX("model.onnx")
for name in sys.argv[1:]:
    network.setInput(numpy.load(name))
    numpy.save(name, network.forward("logits"))
"""

#: Images with the logits that PyTorch gives for them.
Answers = list[tuple[np.ndarray, np.ndarray]]


@torch.no_grad()
def known_answers(deployed: Deployed, shapes: Sequence[tuple[int, int, int]]) -> Answers:
    """The network must take the first shape. It may find the others too small."""
    answers: Answers = []
    for images in map(deployed.example, shapes):
        with suppress(*[RuntimeError] if answers else []):
            answers.append((images.numpy(), deployed(images)[0].double().numpy()))
    return answers


def error_in_onnxruntime(content: bytes, answers: Answers) -> float:
    session = open_session(content)
    return _largest_error(lambda images: session.run(None, {"image": images})[0], answers)


def fault_in_opencv(content: bytes, answers: Answers) -> str | None:
    """Its optimiser may misread a layer without a word. Versions before 5 are not tried."""
    if int(cv2.__version__.partition(".")[0]) < 5:
        return None
    answers = answers[:2]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(content)
        paths = [Path(folder, f"{index}.npy") for index in range(len(answers))]
        for path, (images, _) in zip(paths, answers, strict=True):
            np.save(path, images)
        command = [sys.executable, "-c", _OPENCV_SCRIPT, *(path.name for path in paths)]
        logits = map(np.load, paths)
        try:
            subprocess.run(command, cwd=folder, capture_output=True, check=True)
            error = _largest_error(lambda _: next(logits), answers)
        except (subprocess.CalledProcessError, ValueError):
            return "cannot run this file"
    return None if error <= TOLERANCE else "gets wrong results from this file"


def _largest_error(run: Callable[[np.ndarray], np.ndarray], answers: Answers) -> float:
    errors = []
    for images, expected in answers:
        actual = run(images)
        if actual.shape != expected.shape:
            raise ValueError(f"logits of shape {actual.shape} for images of {images.shape}")
        errors.append(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))
    return float(np.max(errors))
