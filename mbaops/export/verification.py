"""Comparing an ONNX file's logits with PyTorch's."""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import cv2
import numpy as np
import torch

from mbaops.export.deployed import Deployed
from mbaops.inference.onnx_file import open_session

TOLERANCE = 1e-3
HALF_TOLERANCE = 5e-2
# OpenCV crashes on some graphs, so it gets a process. Pipes carry the data, so no disk is needed.
_OPENCV_SCRIPT = """
import sys
sys.path = [folder for folder in sys.path if folder]  # not the working directory
import pickle, cv2, numpy
content, batches = pickle.load(sys.stdin.buffer)
network = cv2.dnn.readNetFromONNX(numpy.frombuffer(content, numpy.uint8))
logits = []
for images in batches:
    network.setInput(images)
    logits.append(network.forward("logits").copy())
pickle.dump(logits, sys.stdout.buffer)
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


def check_in_opencv(content: bytes, answers: Answers, tolerance: float) -> None:
    if fault := _fault_in_opencv(content, answers, tolerance):
        warnings.warn(f"OpenCV's DNN module {fault}; use ONNX Runtime", stacklevel=1)


def _fault_in_opencv(content: bytes, answers: Answers, tolerance: float) -> str | None:
    """Its optimiser may misread a layer without a word. Versions before 5 are not tried."""
    if int(cv2.__version__.partition(".")[0]) < 5:
        return None
    answers = answers[:2]
    job = pickle.dumps((content, [images for images, _ in answers]))
    try:
        command = [sys.executable, "-c", _OPENCV_SCRIPT]
        done = subprocess.run(command, input=job, capture_output=True, check=True)
        logits = iter(pickle.loads(done.stdout))
        error = _largest_error(lambda _: next(logits), answers)
    except (subprocess.CalledProcessError, pickle.UnpicklingError, EOFError, ValueError):
        return "cannot run this file"
    return None if error <= tolerance else "gets wrong results from this file"


def _largest_error(run: Callable[[np.ndarray], np.ndarray], answers: Answers) -> float:
    errors = []
    for images, expected in answers:
        actual = run(images)
        if actual.shape != expected.shape:
            raise ValueError(f"logits of shape {actual.shape} for images of {images.shape}")
        errors.append(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))
    return float(np.max(errors))
