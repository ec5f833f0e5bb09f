"""From pixels to a model's input; training, evaluation, prediction and export all use this."""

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
    # A blocking copy would make the host wait for the GPU at every step.
    statistics = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32)
    mean, std = statistics.view(2, 3, 1, 1).to(images.device, non_blocking=True)
    images = images.to(torch.float32, memory_format=torch.contiguous_format)
    if preprocessing.channel_order == "bgr":
        images = images.flip(-3)
    return torch.addcmul(-mean / std, images, 1 / (255 * std))
