"""The parameters of like layers side by side, so that one call does the work of all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mbaops._compat import parameters_of
from mbaops.fusion.eligibility import is_unmodified, prepared_of, takes
from mbaops.ops.cast import cast_together
from mbaops.ops.prepared import derived


def can_join(layer: Any, cls: type, x: Tensor) -> bool:
    """Whether ``layer`` is a plain ``cls`` with a weight and a bias that can compute on x."""
    if not is_unmodified(layer, cls):
        return False
    weight, bias = parameters_of(layer)
    return bias is not None and takes(weight, x)


def joined(
    owner: nn.Module, name: str, groups: Sequence[Sequence[Tensor]], dtype: torch.dtype | None
) -> list[Tensor]:
    """The concatenation of each group, in ``dtype``. A frozen ``owner`` keeps them by ``name``."""

    def make() -> list[Tensor]:
        tensors = [group[0] if len(group) == 1 else torch.cat(list(group)) for group in groups]
        return tensors if dtype is None else cast_together(tensors, dtype)

    return derived(prepared_of(owner), name + str(dtype), make, *[t for g in groups for t in g])
