"""Comparing an ONNX file's logits with PyTorch's."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import cv2
import numpy as np
import torch

from mbaops.export.deployed import Deployed
from mbaops.inference.onnx_file import open_session

TOLERANCE = 1e-3
HALF_TOLERANCE = 5e-2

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

    def run(images: np.ndarray) -> np.ndarray:
        network.setInput(images)
        return network.forward("logits")

    if int(cv2.__version__.partition(".")[0]) < 5:
        return None
    try:
        network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
        error = _largest_error(run, answers[:2])
    except (cv2.error, ValueError):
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
