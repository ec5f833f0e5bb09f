"""The MobileNetV2 residual block of MBA-ASPP, in stock PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def mrb_hidden(hidden: Tensor, w_depthwise: Tensor, b_depthwise: Tensor | None) -> Tensor:
    """Hardswish, depthwise 3x3, Hardswish."""
    hidden = F.hardswish(hidden)
    hidden = F.conv2d(hidden, w_depthwise, b_depthwise, padding=1, groups=w_depthwise.shape[0])
    return F.hardswish(hidden)


def mrb(
    x: Tensor,
    w_expand: Tensor,
    b_expand: Tensor | None,
    w_depthwise: Tensor,
    b_depthwise: Tensor | None,
    w_project: Tensor,
    b_project: Tensor | None,
    residual: Tensor | None = None,
) -> Tensor:
    """1x1, Hardswish, depthwise 3x3, Hardswish, 1x1, and an optional residual."""
    hidden = mrb_hidden(F.conv2d(x, w_expand, b_expand), w_depthwise, b_depthwise)
    out = F.conv2d(hidden, w_project, b_project)
    return out if residual is None else out + residual
