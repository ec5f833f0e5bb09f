"""Bilinear resizing of small pooled grids, as matrix products.

From a grid of a few cells, the stock kernel spends its time on index arithmetic, and its backward
pass on scattering to the same few addresses.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch


def _weights(cells: Sequence[int], size: int, like: Tensor) -> Tensor:
    """(sum(cells), size): for one axis of each grid, what each cell gives to each pixel."""
    dtype = dispatch.accumulator(like.dtype)
    eyes = (torch.eye(count, dtype=dtype, device=like.device)[None] for count in cells)
    return torch.cat([F.interpolate(eye, size, mode="linear") for eye in eyes], 1)[0].to(like.dtype)


def sum_of_resized(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """``sum(F.interpolate(grid, size, mode="bilinear") for grid in grids)``, in NCHW."""
    first = grids[0]
    if not dispatch.runs_native("norm_act_forward", first):
        resized = [F.interpolate(grid, size, mode="bilinear") for grid in grids]
        return sum(resized[1:], resized[0])
    heights, widths = [grid.shape[2] for grid in grids], [grid.shape[3] for grid in grids]
    across = _weights(widths, size[1], first).split(widths)
    rows = torch.cat([grid @ weights for grid, weights in zip(grids, across, strict=True)], 2)
    down = _weights(heights, size[0], first).T
    return torch.bmm(
        down.expand(rows.shape[0] * rows.shape[1], -1, -1), rows.flatten(0, 1)
    ).unflatten(0, rows.shape[:2])
