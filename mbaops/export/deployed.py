"""The function that an export computes: from stored pixels to logits and a prediction."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.data.pixels import is_strict
from mbaops.inference import decision
from mbaops.inference.preprocessing import from_stored, has_data, preprocess
from mbaops.models import Network


class Deployed(nn.Module):
    """Takes uint8 images (N, H, W, C), or with a `value_range` their stored values as float32."""

    def __init__(self, model: Network, threshold: float | None = None) -> None:
        super().__init__()
        self.model, self.config, self.threshold = model, model.config, threshold
        self.cutoff = decision.threshold_logit(threshold, self.config)
        self.value_range = self.config.preprocessing.value_range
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
        config, preprocessing = self.config, self.config.preprocessing
        stored = image.permute(0, 3, 1, 2)
        x = preprocess(
            from_stored(stored, preprocessing) if self.value_range else stored, preprocessing
        )
        if config.task == "classification":
            logits = self.model(x)
            return logits, logits[:, : config.num_classes].softmax(1)
        if preprocessing.size is None:
            logits = self.model(x)
        else:
            logits = decision.mask_logits(self.model, x)
            logits = F.interpolate(logits, image.shape[1:3], mode="bilinear")
        present = None
        if self.value_range and is_strict(preprocessing):
            present = has_data(stored).float().sum(1, keepdim=True) > 0
        return logits, self._mask(logits, present)

    def _mask(self, logits: Tensor, present: Tensor | None) -> Tensor:
        config = self.config
        if config.task == "multilabel":
            labels = logits[:, : config.num_classes] > self.cutoff
            return labels if present is None else labels & present
        mask = decision.with_threshold(logits, self.cutoff).argmax(1)
        if config.void_id is not None:
            mask = mask.masked_fill(mask >= config.num_classes, config.void_id)
        if present is not None and (mark := decision.no_data_id(config)) is not None:
            mask = torch.where(present[:, 0], mask, mark)
        return mask
