"""Cropping that exports with dynamic sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mbaops._compat import is_exporting


def crop(x: Tensor, size: Sequence[int] | None) -> Tensor:
    """The top-left corner of a map, at most ``size``; all of it if that is None."""
    if size is None:
        return x
    if not is_exporting():
        return x[:, :, : size[0], : size[1]]
    # With a view, the export would hold only for sizes that crop as the example does.
    for dim, length in enumerate(size, 2):
        if isinstance(length, torch.SymInt) or length < x.shape[dim]:
            x = x.narrow_copy(dim, 0, length)
    return x
