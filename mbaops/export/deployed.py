"""The function that an export computes: from stored pixels to logits and a prediction."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.inference.preprocessing import from_stored, preprocess
from mbaops.models import config_of


class Deployed(nn.Module):
    """Takes uint8 images (N, H, W, C), or with a `value_range` their stored values as float32."""

    def __init__(self, model: nn.Module, value_range: Any) -> None:
        super().__init__()
        self.model, self.config, self.value_range = model, config_of(model), value_range
        self.outputs = (
            "logits",
            "probabilities" if self.config.task == "classification" else "mask",
        )

    def example(self, shape: tuple[int, int, int]) -> Tensor:
        """Random images of the input's type, for a shape (N, H, W)."""
        levels = torch.rand(
            *shape, self.config.in_channels, generator=torch.Generator().manual_seed(0)
        )
        if self.value_range is None:
            return (levels * 256).to(torch.uint8)
        low, high = torch.tensor(self.value_range, dtype=torch.float32).unbind(-1)
        return low + levels * (high - low)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        logits = self.model(self._input(image.permute(0, 3, 1, 2)))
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

    def _input(self, x: Tensor) -> Tensor:
        preprocessing = self.config.preprocessing
        if self.value_range is not None:
            x = from_stored(x, replace(preprocessing, value_range=self.value_range))
        return preprocess(x, preprocessing)
