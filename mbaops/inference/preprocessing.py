"""From pixels to a model's input; training, evaluation, prediction and export all use this."""

from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from mbaops.data.pixels import LARGEST_VALUE, NO_DATA_VALUES, is_strict, mean_pixel
from mbaops.data.resizing import resize
from mbaops.models.config import Preprocessing


def preprocess(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Pixels (N, C, H, W) on the scale 0 to 255, of any dtype, as float32 model input."""
    if preprocessing.size is not None:
        images = resize(images, preprocessing.size)
    return normalize(images, preprocessing)


def from_stored(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Stored values (N, C, H, W) as pixels, as `read_pixels` gives them. White is 1 by default."""
    images = images.float()
    low, step = _scale(preprocessing, images.device)
    is_real = has_data(images)
    pixels = ((torch.where(is_real, images, 0.0) - low) / step).clamp(0, 255)
    if not is_strict(preprocessing):
        return pixels
    return torch.where(
        is_real, pixels, low.new_tensor(mean_pixel(preprocessing).tolist()).view(-1, 1, 1)
    )


def has_data(images: Tensor) -> Tensor:
    """Which stored values are measurements, and not marks of missing ones."""
    # NaN is not equal to itself, and not every runtime has an operator that finds it.
    is_real = (images == images) & (images.abs() < LARGEST_VALUE)
    for value in NO_DATA_VALUES:
        is_real = is_real & (images != value)
    return is_real


def to_stored(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """The stored values that `from_stored` turns into these pixels."""
    low, step = _scale(preprocessing, pixels.device)
    return low + pixels * step


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """As `preprocess`, without resizing. The batch dimension is optional."""
    coefficients = _coefficients.__wrapped__ if torch.compiler.is_compiling() else _coefficients
    scale, shift = coefficients(preprocessing, images.device)
    images = images.to(torch.float32, memory_format=torch.contiguous_format)
    if preprocessing.channel_order == "bgr":
        images = images.flip(-3)
    return torch.addcmul(shift, images, scale)


def _scale(preprocessing: Preprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """The stored value of black in each channel, and the step from one pixel level to the next."""
    bounds = torch.tensor(preprocessing.value_range or (0, 1), dtype=torch.float32, device=device)
    low, high = bounds.view(-1, 2, 1, 1).unbind(1)
    return low, (high - low) / 255


@cache
def _coefficients(preprocessing: Preprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """They are kept: a copy at each call would wait for the GPU, and CUDA graphs point at them."""
    with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
        statistics = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32)
        mean, std = statistics.view(2, -1, 1, 1)
        return (1 / (255 * std)).to(device), (-mean / std).to(device)
