"""The small layers that ESPNet and DB-ASPP are made of."""

from collections.abc import Sequence

from torch import Tensor, nn

from mbaops import fusion

NORM_EPS = 1e-3


class NormPReLU(nn.Module):
    """Concatenates its inputs over channels, then applies BatchNorm and a per-channel PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, eps=NORM_EPS)
        self.act = nn.PReLU(channels)

    def forward(self, *parts: Tensor) -> Tensor:
        return fusion.run_joined([self.norm, self.act], parts)


class ConvPReLU(nn.Module):
    """Concatenates its inputs over channels, then applies `conv`, BatchNorm if asked, and PReLU."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, norm: bool = True) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels, eps=NORM_EPS) if norm else None
        self.act = nn.PReLU(conv.out_channels)

    def forward(self, *parts: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """`size` crops the convolution's result at the bottom and right."""
        return fusion.run_narrow(self.conv, parts, self.norm, self.act, size=size)
