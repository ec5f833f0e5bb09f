"""Resizing to a model's working size, in training, scoring, prediction and export alike."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops._compat import is_exporting


def resize(images: Tensor, size: tuple[int, int], keep_uint8: bool = False) -> Tensor:
    """Antialiased bilinear resizing of (N, C, H, W), as float32.

    `keep_uint8` computes such images in whole levels, which is much faster on the CPU.
    """
    images = images if keep_uint8 and images.dtype == torch.uint8 else images.float()
    if not is_exporting():
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    # Only ONNX Runtime honours the antialiasing of a Resize.
    return _resampling(images.shape[2], size[0]) @ images @ _resampling(images.shape[3], size[1]).T


def resize_sample(
    pixels: np.ndarray, labels: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Pixels (H, W, C) keep their type."""
    if pixels.shape[:2] == size:
        return pixels, labels
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized = resize(image, size, keep_uint8=True)
    labels = resize_labels(labels, size)
    return np.ascontiguousarray(resized[0].permute(1, 2, 0).numpy(), pixels.dtype), labels


def resize_labels(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The label under the centre of each new pixel, as bilinear resizing has it."""
    for axis, count in enumerate(size):
        labels = labels.take((2 * np.arange(count) + 1) * labels.shape[axis] // (2 * count), axis)
    return labels


def _resampling(old: int, new: int) -> Tensor:
    """The matrix (new, old) of that resizing: a triangle around each new pixel."""
    centres = torch.arange(old).float() + 0.5
    scale = (centres[-1:] + 0.5) / new
    distances = centres - (torch.arange(new).float()[:, None] + 0.5) * scale
    weights = (1 - distances.abs() / scale.clamp_min(1)).relu()
    return weights / weights.sum(1, keepdim=True)
