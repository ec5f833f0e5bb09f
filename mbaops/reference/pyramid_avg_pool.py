"""Average pooling with several windows."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def pyramid_avg_pool(x: Tensor, windows: Sequence[int]) -> list[Tensor]:
    """Each window is its own stride. Partial windows are kept, and average their real pixels."""
    return [F.avg_pool2d(x, size, ceil_mode=True, count_include_pad=False) for size in windows]
