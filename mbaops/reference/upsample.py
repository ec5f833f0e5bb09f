"""The loss and the prediction from small logits, in stock PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def _resize(logits: Tensor, size: Sequence[int]) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.interpolate(wide, tuple(size), mode="bilinear", align_corners=False)


def upsample_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = 255
) -> Tensor:
    """The mean cross-entropy of the resized logits; zero where no pixel counts."""
    resized, target = _resize(logits, target.shape[1:]), target.long()
    counted = target != ignore_index
    if weight is None:
        total = counted.sum()
    else:
        weight = weight.detach().to(resized.dtype)
        total = (weight[target * counted] * counted).sum()
    loss = F.cross_entropy(resized, target, weight, ignore_index=ignore_index, reduction="sum")
    return loss / torch.where(total == 0, 1, total)


def upsample_argmax(logits: Tensor, size: int | Sequence[int]) -> Tensor:
    """The class of each pixel of the resized logits."""
    # max() is several times faster than argmax() over an outer dimension.
    return _resize(logits, (size, size) if isinstance(size, int) else size).max(1).indices
