"""The small layers that ESPNet and DB-ASPP are made of."""

import torch
from torch import Tensor, nn

NORM_EPS = 1e-3


class NormPReLU(nn.Module):
    """Concatenates its inputs over channels, then applies BatchNorm and a per-channel PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, eps=NORM_EPS)
        self.act = nn.PReLU(channels)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.act(self.norm(torch.cat(parts, 1)))


class ConvPReLU(nn.Module):
    """Concatenates its inputs over channels, then applies `conv`, BatchNorm if asked, and PReLU."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, norm: bool = True) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels, eps=NORM_EPS) if norm else None
        self.act = nn.PReLU(conv.out_channels)

    def forward(self, *parts: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """`size` crops the convolution's result at the bottom and right."""
        x = self.conv(torch.cat(parts, 1))
        if size is not None:
            x = x[:, :, : size[0], : size[1]]
        return self.act(x if self.norm is None else self.norm(x))
