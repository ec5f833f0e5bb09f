"""A pyramid's global poolings. Each output is of rank one: `vector[n, c] * mask[n, y, x]`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops._compat import is_exporting, parameters_of
from mbaops.fusion.eligibility import is_pointwise, is_same_3x3, is_unmodified
from mbaops.nn._fused.global_pooling import is_weighted_sum
from mbaops.nn._fused.joining import can_join, joined
from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.global_pooling import CARAFEPooling, GlobalPooling
from mbaops.ops.carafe import carafe_from_logits
from mbaops.ops.global_pools import global_pools
from mbaops.reference.norm_act import concatenate

# With a 5x5 window, a constant map has five kinds of row: two at each border, and the interior.
_WINDOW = 5


def _is_as_built(upsample: Any, x: Tensor) -> bool:
    if not is_unmodified(upsample, CARAFEPack):
        return False
    compressor, encoder = upsample.channel_compressor, upsample.content_encoder
    return (
        (upsample.scale_factor, upsample.up_kernel, upsample.up_group) == (2, _WINDOW, 1)
        and can_join(compressor, nn.Conv2d, x)
        and can_join(encoder, nn.Conv2d, x)
        and is_pointwise(compressor)
        and is_same_3x3(encoder)
        and encoder.groups == 1
    )


def find(branches: Sequence[Any], x: Tensor) -> list[int]:
    """The positions of the branches that may be computed here, together."""
    found, shape = [], None
    for index, branch in enumerate(branches):
        if is_unmodified(branch, GlobalPooling):
            found.append(index)
        elif is_unmodified(branch, CARAFEPooling) and _is_as_built(branch.upsample, x):
            own = branch.upsample.channel_compressor.weight.shape
            if own == (shape := shape or own):
                found.append(index)
    return found


def vectors_in_one_read(
    branches: Sequence[Any], x: Tensor, readers: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Each branch's `vector`, and x for each of its other readers, as `global_pools` gives it."""
    kinds = [kind for kind in ("avg", "max") if any([b.pooling == kind for b in branches])]
    weighted = [b for b in branches if b.pooling == "conv" and is_weighted_sum(b.pool)][:1]
    if not (kinds or weighted):
        return [branch.vector(x) for branch in branches], [x] * readers
    weight = (
        joined(weighted[0], "pool", [[weighted[0].pool.weight]], x.dtype)[0] if weighted else None
    )
    stacked, *maps = global_pools(x, weight, "avg" in kinds, "max" in kinds, readers)
    pooled = stacked.view(-1, *x.shape[:2], 1, 1)
    pools = pooled.unbind() if pooled.shape[0] > 1 else [pooled.squeeze(0)]
    vectors = []
    for branch in branches:
        if branch.pooling in kinds:
            vectors.append(branch.project(pools[kinds.index(branch.pooling)]))
        elif weighted and branch is weighted[0]:
            vectors.append(branch.project(pools[-1]))
        else:
            vectors.append(branch.vector(x))
    return vectors, maps


def masks(branches: Sequence[Any], vectors: Sequence[Tensor], size: Sequence[int]) -> list[Any]:
    """Each branch's mask as (N, H * W), or None where it is 1 everywhere."""
    carafe = [i for i, branch in enumerate(branches) if isinstance(branch, CARAFEPooling)]
    if not carafe:
        return [None] * len(branches)
    inputs = concatenate([vectors[i] for i in carafe])
    found = _carafe_masks([branches[i].upsample for i in carafe], inputs, size)
    return [found[carafe.index(i)] if i in carafe else None for i in range(len(branches))]


def _carafe_masks(packs: Sequence[Any], vectors: Tensor, size: Sequence[int]) -> Sequence[Tensor]:
    """CARAFE of ones, on the smallest map that has every kind of pixel. Each pack is a group."""
    layers = [
        (*parameters_of(p.channel_compressor), *parameters_of(p.content_encoder)) for p in packs
    ]
    w_compress, b_compress, w_encode, b_encode = joined(
        packs[0], "groups", list(zip(*layers, strict=True)), vectors.dtype
    )
    (height, width), groups = size, len(packs)
    smaller: Any = torch.sym_min if is_exporting() else min
    small = [smaller((side + 1) // 2, _WINDOW) for side in size]
    compressed = F.conv2d(vectors, w_compress, b_compress, groups=groups).expand(-1, -1, *small)
    logits = F.conv2d(compressed, w_encode, b_encode, padding=1, groups=groups)
    mask = carafe_from_logits(
        logits.new_ones(logits.shape[0], groups, *small), logits, _WINDOW, groups
    )
    mask = _stretch(_stretch(mask.flatten(0, 1), 1, height), 2, width)
    mask = mask.reshape(-1, groups * height * width)
    return mask.chunk(groups, 1) if groups > 1 else [mask]


def _stretch(mask: Tensor, dim: int, size: int) -> Tensor:
    """Repeats the interior pair of rows of an upsampled 5-row mask until there are `size`."""
    if is_exporting():  # The graph must hold for any size, so it cannot branch on this one.
        rows = torch.arange(size, device=mask.device)
        repeats = (size + 1) // 2 - mask.shape[dim] // 2
        skipped = torch.minimum((rows // 2 - 2).clamp(min=0), torch.full_like(rows, repeats))
        return mask.index_select(dim, rows - 2 * skipped)
    interior = (size + 1) // 2 - (_WINDOW - 1)
    if interior > 1:
        before, pair, after = mask.unflatten(dim, (_WINDOW, 2)).split([2, 1, 2], dim)
        repeated = pair.expand([interior if axis == dim else -1 for axis in range(4)])
        mask = torch.cat([before, repeated, after], dim).flatten(dim, dim + 1)
    return mask if mask.shape[dim] == size else mask.narrow(dim, 0, size)
