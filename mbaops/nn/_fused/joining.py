"""The parameters of like layers side by side, so that one call does the work of all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mbaops.fusion.eligibility import prepared_of
from mbaops.ops.prepared import derived


def joined(
    owner: nn.Module, name: str, groups: Sequence[Sequence[Tensor]], dtype: torch.dtype | None
) -> list[Tensor]:
    """The concatenation of each group, in ``dtype``. A frozen ``owner`` keeps them by ``name``."""

    def make() -> list[Tensor]:
        tensors = [group[0] if len(group) == 1 else torch.cat(list(group)) for group in groups]
        return [t if dtype in (None, t.dtype) else t.to(dtype) for t in tensors]

    return derived(prepared_of(owner), name + str(dtype), make, *[t for g in groups for t in g])
