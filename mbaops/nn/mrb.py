"""The MobileNetV2 residual block (MRB), which in spite of its name has no skip connection."""

from torch import Tensor, nn

from mbaops import fusion
from mbaops.fusion.eligibility import is_depthwise, is_same_3x3, is_unmodified
from mbaops.fusion.matcher import Layer
from mbaops.ops.mrb import mrb_hidden
from mbaops.reference.activation import HARDSWISH


class MRB(nn.Module):
    """MobileNetV2 residual block (MRB): 1x1, Hardswish, depthwise 3x3, Hardswish, 1x1.

    Each convolution has a bias, and the input is not added.
    It maps (N, in_channels, H, W) to (N, out_channels, H, W).

    Args:
        in_channels: width of the input.
        hidden_channels: width of the depthwise convolution. By default four times the input's.
        out_channels: width of the output. By default that of the input.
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
        return fusion.run([*self.layers(), fusion.Add(residual)], x)

    def layers(self) -> list[Layer]:
        return [self.expand, HARDSWISH, self.depthwise, HARDSWISH, self.project]

    @property
    def entry(self) -> nn.Conv2d:
        return self.expand

    def refine(self, z: Tensor) -> Tensor:
        """All that follows the first convolution."""
        depthwise = self.depthwise
        if (
            is_unmodified(depthwise, nn.Conv2d)
            and is_depthwise(depthwise)
            and is_same_3x3(depthwise)
        ):
            return fusion.run([self.project], mrb_hidden(z, depthwise.weight, depthwise.bias))
        return fusion.run([HARDSWISH, depthwise, HARDSWISH, self.project], z)
