"""From pixels to a model's input; training, evaluation, prediction and export all use this."""

from contextlib import nullcontext
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.models.config import Preprocessing


def preprocess(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """RGB images (N, 3, H, W) on the scale 0 to 255, of any dtype, as float32 model input."""
    if preprocessing.size is not None:
        images = F.interpolate(images.float(), preprocessing.size, mode="bilinear", antialias=True)
    return normalize(images, preprocessing)


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """As `preprocess`, without resizing. The batch dimension is optional."""
    coefficients = _coefficients.__wrapped__ if torch.compiler.is_compiling() else _coefficients
    scale, shift = coefficients(preprocessing, images.device)
    images = images.to(torch.float32, memory_format=torch.contiguous_format)
    if preprocessing.channel_order == "bgr":
        images = images.flip(-3)
    return torch.addcmul(shift, images, scale)


@cache
def _coefficients(preprocessing: Preprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """They are kept: a copy at each call would wait for the GPU, and CUDA graphs point at them."""
    with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
        statistics = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32)
        mean, std = statistics.view(2, 3, 1, 1)
        return (1 / (255 * std)).to(device), (-mean / std).to(device)
