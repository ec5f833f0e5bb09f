"""The function that an export computes: from stored pixels to logits and a prediction."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops._compat import is_exporting
from mbaops.inference.preprocessing import normalize, preprocess
from mbaops.models import config_of


class Deployed(nn.Module):
    """Takes uint8 images (N, H, W, 3), or with a `value_range` their stored values as float32."""

    def __init__(self, model: nn.Module, value_range: tuple[float, float] | None) -> None:
        super().__init__()
        self.model, self.config, self.value_range = model, config_of(model), value_range
        self.outputs = (
            "logits",
            "probabilities" if self.config.task == "classification" else "mask",
        )

    def example(self, shape: tuple[int, int, int]) -> Tensor:
        """Random images of the input's type, for a shape (N, H, W)."""
        levels = torch.rand(*shape, 3, generator=torch.Generator().manual_seed(0))
        if self.value_range is None:
            return (levels * 256).to(torch.uint8)
        low, high = self.value_range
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
            # As `to_rgb` scales a file. NaN, which marks missing data, is not equal to itself.
            low, high = self.value_range
            x = ((torch.where(x == x, x, 0.0) - low) / ((high - low) / 255)).clamp(0, 255)
        if preprocessing.size is None or not is_exporting():
            return preprocess(x, preprocessing)
        # Only ONNX Runtime honours the antialiasing of a Resize.
        height, width = preprocessing.size
        resized = _resampling(x.shape[2], height) @ x.float() @ _resampling(x.shape[3], width).T
        return normalize(resized, preprocessing)


def _resampling(old: int, new: int) -> Tensor:
    """The matrix (new, old) of antialiased bilinear resizing: a triangle around each new pixel."""
    centres = torch.arange(old).float() + 0.5
    scale = (centres[-1:] + 0.5) / new
    distances = centres - (torch.arange(new).float()[:, None] + 0.5) * scale
    weights = (1 - distances.abs() / scale.clamp_min(1)).relu()
    return weights / weights.sum(1, keepdim=True)
