"""The small layers that ESPNet and DB-ASPP are made of."""

from collections.abc import Sequence

from torch import Tensor, nn

from mbaops.nn.norm_act import fuses, norm_act, tail_of
from mbaops.nn.plain import is_plain
from mbaops.ops.channels_last import runs_fused
from mbaops.ops.narrow_conv import narrow_conv2d, output_size
from mbaops.reference.crop import crop
from mbaops.reference.norm_act import NormAct, concatenate

NORM_EPS = 1e-3


def to_planar(x: Tensor) -> Tensor:
    """`x` in NCHW, where narrow layers waste no SIMD lanes. The reference path keeps its layout."""
    return x.contiguous() if runs_fused(x) else x


def is_narrow_conv(conv: nn.Conv2d | nn.ConvTranspose2d) -> bool:
    """Whether `narrow_conv2d` may stand in for calling `conv`."""
    if not is_plain(conv, nn.Conv2d, nn.ConvTranspose2d) or conv.padding_mode != "zeros":
        return False
    kernel, stride, padding = conv.kernel_size, conv.stride, conv.padding
    if isinstance(padding, str):
        return False
    square = kernel[0] == kernel[1] and stride[0] == stride[1] and padding[0] == padding[1]
    return square and conv.groups == 1 and conv.dilation == (1, 1) and not any(conv.output_padding)


def convolve(
    conv: nn.Conv2d | nn.ConvTranspose2d,
    parts: Sequence[Tensor],
    norm: nn.Module | None = None,
    act: nn.Module | None = None,
    size: Sequence[int] | None = None,
    relay: bool = False,
) -> Tensor:
    """`act(norm(conv(cat(parts, dim=1))))`, fused as far as the modules allow.

    `size` crops the convolution's result at the bottom and right. `relay` is `narrow_conv2d`'s.
    """
    plain = is_narrow_conv(conv) and parts[0].dim() == 4
    if not plain or (norm is not None and conv.bias is not None):
        return norm_act(crop(conv(concatenate(parts)), size), norm, act)
    stride, padding, bias = conv.stride[0], int(conv.padding[0]), conv.bias
    fused, tail = fuses(norm, act), None
    if fused and (norm is not None or act is not None):
        pixels = size or output_size(
            parts[0], conv.kernel_size[0], stride, padding, conv.transposed
        )
        tail = tail_of(norm, act, (parts[0].shape[0], conv.out_channels, *pixels))
    if bias is not None:
        tail = (tail or NormAct())._replace(bias=bias)
    x = narrow_conv2d(parts, conv.weight, stride, padding, conv.transposed, size, tail, relay)
    return x if fused else norm_act(x, norm, act)


class NormPReLU(nn.Module):
    """Concatenates its inputs over channels, then applies BatchNorm and a per-channel PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, eps=NORM_EPS)
        self.act = nn.PReLU(channels)

    def forward(self, *parts: Tensor) -> Tensor:
        return norm_act(parts, self.norm, self.act)


class ConvPReLU(nn.Module):
    """Concatenates its inputs over channels, then applies `conv`, BatchNorm if asked, and PReLU."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, norm: bool = True) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels, eps=NORM_EPS) if norm else None
        self.act = nn.PReLU(conv.out_channels)

    def forward(self, *parts: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """`size` crops the convolution's result at the bottom and right."""
        return convolve(self.conv, parts, self.norm, self.act, size)
