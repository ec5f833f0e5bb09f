"""The OMRB with both of its norms in one pass, and its sum inside the MRB's last product."""

from typing import Any

from torch import Tensor, nn

from mbaops.fusion.eligibility import is_unmodified, prepared_of
from mbaops.fusion.matcher import match
from mbaops.nn.mrb import MRB
from mbaops.ops.checks import check_batch
from mbaops.ops.omrb import omrb_paths
from mbaops.selection.backend import backend_of


def refine(block: Any, z: Tensor) -> Tensor | None:
    layer_norm, dropout, groups = block.layer_norm, block.dropout, match([block.batch_norm])
    if not (
        backend_of(z)
        and z.dim() == 4
        and len(groups) == 1
        and groups[0].norm is block.batch_norm
        and not groups[0].activation
        and is_unmodified(layer_norm, nn.LayerNorm)
        and layer_norm.bias is not None
        and is_unmodified(dropout, nn.Dropout)
    ):
        return None
    norm = groups[0].epilogue(z.shape[1], z.numel() // z.shape[1])
    if norm.batch_statistics:
        check_batch("OMRB", z.shape)
    affine = layer_norm.weight, layer_norm.bias, layer_norm.eps
    probability = dropout.p if dropout.training else 0
    normed, vertical = omrb_paths(z, norm, *affine, probability, prepared_of(block))
    if is_unmodified(block.mrb, MRB):
        return block.mrb(normed, vertical)
    return block.mrb(normed) + vertical
