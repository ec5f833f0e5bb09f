"""Bilinear resizing of small pooled grids, as matrix products.

From a grid of a few cells, the stock kernel spends its time on index arithmetic, and its backward
pass on scattering to the same few addresses.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate, Choice


def _shares(cells: tuple[int, ...], size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(sum(cells), size): for one axis of each grid, what each cell gives to each pixel."""
    wide = dispatch.accumulator(dtype)
    eyes = (torch.eye(count, dtype=wide, device=device)[None] for count in cells)
    return torch.cat([F.interpolate(eye, size, mode="linear") for eye in eyes], 1)[0].to(dtype)


_kept_shares = lru_cache(64)(torch.inference_mode(False)(_shares))


def _stock(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    first, *others = [F.interpolate(grid, size, mode="bilinear") for grid in grids]
    return sum(others, first)


def _as_products(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    first = grids[0]
    # A trace, or a CUDA graph of a forced call, has to hold the making of the matrices too.
    eager = not torch.compiler.is_compiling() and on_cpu(first) and type(first) is Tensor
    shares, kind = _kept_shares if eager else _shares, (first.dtype, first.device)
    rows = torch.cat([grid @ shares((grid.shape[3],), size[1], *kind) for grid in grids], 2)
    down, planes = (
        shares(tuple([grid.shape[2] for grid in grids]), size[0], *kind),
        rows.flatten(0, 1),
    )
    return torch.bmm(down.T.expand(planes.shape[0], -1, -1), planes).unflatten(0, first.shape[:2])


_CHOICE = Choice("resize_grids", _stock, matmul=Candidate(_as_products))


def sum_of_resized(grids: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """``sum(F.interpolate(grid, size, mode="bilinear") for grid in grids)``."""
    first = grids[0]
    return _CHOICE.pick(first, dispatch.needs_grad(first), operand=(len(grids), *size))(grids, size)
