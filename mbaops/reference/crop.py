"""Cropping that exports with dynamic sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def crop(x: Tensor, size: Sequence[int] | None) -> Tensor:
    """The top-left corner of a map, at most ``size``; all of it if that is None."""
    if size is None:
        return x
    if torch.compiler.is_exporting():
        # With a view, the export would hold only for sizes that crop as the example does.
        return torch.slice_copy(torch.slice_copy(x, 2, 0, size[0]), 3, 0, size[1])
    return x[:, :, : size[0], : size[1]]
