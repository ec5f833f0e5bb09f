"""Several grids, resized to one size and concatenated."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_concat(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """The grids after bilinear resizing, joined over channels."""
    return torch.cat([F.interpolate(grid, size, mode="bilinear") for grid in grids], 1)
