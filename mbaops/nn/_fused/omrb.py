"""The OMRB with both of its norms in one pass, and its sum inside the MRB's last product."""

from typing import Any

from torch import Tensor, nn

from mbaops._compat import parameters_of
from mbaops.fusion.bottleneck import is_bottleneck, mrb_layers
from mbaops.fusion.eligibility import (
    is_map,
    is_unmodified,
    is_unmodified_pointwise,
    prepared_of,
    takes,
)
from mbaops.fusion.matcher import Group, match
from mbaops.nn.mrb import MRB
from mbaops.ops import dispatch
from mbaops.ops.checks import check_batch
from mbaops.ops.mrb import FusedConv
from mbaops.ops.omrb import run_omrb
from mbaops.reference.omrb import Paths
from mbaops.selection.backend import backend_of


def _mrb_layers(mrb: Any, x: Tensor, channels: int) -> list[FusedConv] | None:
    if not (is_unmodified(mrb, MRB) and is_bottleneck(groups := match(mrb.layers()))):
        return None
    layers = mrb_layers(groups, x, channels)
    return layers if layers and layers[2].weight.shape[0] == channels else None


def _paths(block: Any, x: Tensor, channels: int) -> Paths | None:
    layer_norm, dropout, groups = block.layer_norm, block.dropout, match([block.batch_norm])
    if not (
        len(groups) == 1
        and groups[0].norm is block.batch_norm
        and not groups[0].activation
        and is_unmodified(layer_norm, nn.LayerNorm)
        and is_unmodified(dropout, nn.Dropout)
    ):
        return None
    (weight, bias), dtype = parameters_of(layer_norm), dispatch.compute_dtype(x)
    if bias is None or weight.dtype not in (dtype, dispatch.accumulator(dtype)):
        return None
    norm = groups[0].epilogue(channels, x.numel() // x.shape[1])
    if norm.batch_statistics:
        check_batch("OMRB", x.shape)
    return Paths(norm, weight, bias, layer_norm.eps, dropout.p if dropout.training else 0)


def _run(block: Any, x: Tensor, overlap: FusedConv | None, channels: int) -> Tensor | None:
    if (layers := _mrb_layers(block.mrb, x, channels)) and (paths := _paths(block, x, channels)):
        return run_omrb(x, overlap, paths, layers)
    return None


def forward(block: Any, x: Tensor) -> Tensor | None:
    conv = block.overlap
    if not (is_map(x) and backend_of(x) and is_unmodified_pointwise(conv)):
        return None
    weight, _ = parameters_of(conv)
    epilogue = Group(conv).conv_epilogue()
    if not (epilogue and takes(weight, x) and weight.shape[1] == x.shape[1]):
        return None
    return _run(block, x, FusedConv(weight, epilogue, prepared_of(conv)), weight.shape[0])


def refine(block: Any, z: Tensor) -> Tensor | None:
    if not (is_map(z) and backend_of(z) and z.dtype == dispatch.compute_dtype(z)):
        return None
    return _run(block, z, None, z.shape[1])
