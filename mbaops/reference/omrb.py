"""The overlap MobileNetV2 residual block of MBA-ASPP, in stock PyTorch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.dropout import seeded_dropout
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.mrb import mrb
from mbaops.reference.norm_act import norm_act


def channel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """LayerNorm over the channels of each pixel of an (N, C, H, W) tensor."""
    rows = x.permute(0, 2, 3, 1).to(weight.dtype)  # on CUDA, stock takes no mixture of dtypes
    return F.layer_norm(rows, weight.shape, weight, bias, eps).to(x.dtype).permute(0, 3, 1, 2)


class Paths(NamedTuple):
    """What an OMRB does to z before its MRB, and beside it."""

    norm: Epilogue
    ln_weight: Tensor
    ln_bias: Tensor
    ln_eps: float
    dropout: float = 0
    #: Added to each channel after the dropout. The MRB's last bias travels here.
    offset: Tensor | None = None
    #: Fixes the dropout's mask, which is otherwise drawn from torch's generator.
    seed: Tensor | None = None


def omrb_paths(z: Tensor, paths: Paths) -> tuple[Tensor, Tensor]:
    """`layer_norm(z)` over channels, and `dropout(relu(batch_norm(z))) + offset`."""
    norm, ln_weight, ln_bias, ln_eps, dropout, offset, seed = paths
    vertical = F.relu(norm_act(z, norm))
    if seed is not None:
        vertical = seeded_dropout(vertical, dropout, seed)
    elif dropout:
        vertical = F.dropout(vertical, dropout)
    if offset is not None:
        vertical = vertical + offset.to(z.dtype)[:, None, None]
    return channel_layer_norm(z, ln_weight, ln_bias, ln_eps), vertical


def omrb(
    x: Tensor,
    w_overlap: Tensor,
    bn_weight: Tensor,
    bn_bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    ln_weight: Tensor,
    ln_bias: Tensor,
    w_expand: Tensor,
    b_expand: Tensor | None,
    w_depthwise: Tensor,
    b_depthwise: Tensor | None,
    w_project: Tensor,
    b_project: Tensor | None,
    training: bool = False,
    momentum: float = 0.1,
    bn_eps: float = 1e-5,
    ln_eps: float = 1e-6,
    dropout: float = 0.0,
) -> Tensor:
    """With z = conv1x1(x): `dropout(relu(batch_norm(z))) + mrb(layer_norm(z))`."""
    z = F.conv2d(x, w_overlap)
    vertical = F.batch_norm(
        z, running_mean, running_var, bn_weight, bn_bias, training, momentum, bn_eps
    )
    vertical = F.dropout(F.relu(vertical), dropout, training)
    normed = channel_layer_norm(z, ln_weight, ln_bias, ln_eps)
    return vertical + mrb(
        normed, w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project
    )
