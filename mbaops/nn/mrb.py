"""The MobileNetV2 residual block (MRB), which in spite of its name has no skip connection."""

import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.nn.dense_conv import is_plain_pointwise
from mbaops.nn.plain import is_depthwise, is_plain, is_same_3x3
from mbaops.ops.dense_conv import dense_conv2d
from mbaops.ops.mrb import mrb, mrb_hidden


class MRB(nn.Module):
    """1x1, Hardswish, depthwise 3x3, Hardswish, 1x1, each convolution with a bias.

    `out_channels` defaults to `in_channels`, and `hidden_channels` to four times that.
    """

    def __init__(
        self, in_channels: int, hidden_channels: int | None = None, out_channels: int | None = None
    ) -> None:
        super().__init__()
        hidden = 4 * in_channels if hidden_channels is None else hidden_channels
        self.expand = nn.Conv2d(in_channels, hidden, 1)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.project = nn.Conv2d(hidden, in_channels if out_channels is None else out_channels, 1)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The block's output, plus `residual` if one is given."""
        expand, depthwise, project = self.expand, self.depthwise, self.project
        if is_plain_pointwise(expand) and _are_as_built(depthwise, project):
            hidden = (expand.weight, expand.bias, depthwise.weight, depthwise.bias)
            return mrb(x, *hidden, project.weight, project.bias, residual)
        out = self.refine(expand(x))
        return out if residual is None else out + residual

    @property
    def entry(self) -> nn.Conv2d:
        return self.expand

    def refine(self, z: Tensor) -> Tensor:
        """All that follows the first convolution."""
        if not _are_as_built(self.depthwise, self.project):
            return self.project(F.hardswish(self.depthwise(F.hardswish(z))))
        hidden = mrb_hidden(z, self.depthwise.weight, self.depthwise.bias)
        return dense_conv2d(hidden, self.project.weight, self.project.bias)


def _are_as_built(depthwise: nn.Module, project: nn.Module) -> bool:
    return (
        is_plain(depthwise, nn.Conv2d)
        and is_depthwise(depthwise)
        and is_same_3x3(depthwise)
        and is_plain_pointwise(project)
    )
