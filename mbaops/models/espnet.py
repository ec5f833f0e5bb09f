"""ESPNet (Mehta et al., 2018), and its improved form with DB-ASPP (Jin et al., 2021)."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.nn.dbaspp import DBASPP
from mbaops.nn.esp import ESP
from mbaops.nn.prelu_layers import NORM_EPS, ConvPReLU, NormPReLU

Decoder = Literal["cityscapes", "camvid"]
Context = Literal["dbaspp", "denseaspp", "densenet", "aspp", "none"]

# The paper's context ablation, as arguments of DBASPP.
CONTEXTS: dict[str, dict[str, Any]] = {
    "dbaspp": {"rates": (1, 2, 5, 9), "dense": True, "norm": False},
    "denseaspp": {"rates": (3, 6, 12, 18), "dense": True, "norm": True},
    "densenet": {"rates": (1, 1, 1, 1), "dense": True, "norm": True},
    "aspp": {"rates": (1, 6, 12, 18), "dense": False, "norm": True},
}


class ESPNet(nn.Module):
    """The encoder and decoder. A child's name ends in the stride of the map that it works on."""

    def __init__(
        self,
        num_classes: int,
        p: int = 2,
        q: int = 8,
        decoder: Decoder = "cityscapes",
        separable: bool = False,
        context: DBASPP | None = None,
    ) -> None:
        super().__init__()
        if min(num_classes, p, q) < 1:
            raise InputError(
                f"ESPNet: num_classes, p and q must be at least 1, got {num_classes}, {p} and {q}"
            )
        if decoder not in ("cityscapes", "camvid"):
            raise InputError(f"ESPNet: decoder must be cityscapes or camvid, got {decoder!r}")
        self.decoder = decoder

        self.stem = ConvPReLU(nn.Conv2d(3, 16, 3, stride=2, padding=1, bias=False))
        self.fuse2 = NormPReLU(16 + 3)
        self.down4 = ESP(19, 64, stride=2, separable=separable)
        self.blocks4 = nn.Sequential(*(ESP(64, separable=separable) for _ in range(p)))
        self.fuse4 = NormPReLU(64 + 64 + 3)
        self.down8 = ESP(131, 128, stride=2, separable=separable)
        self.blocks8 = nn.Sequential(*(ESP(128, separable=separable) for _ in range(q)))
        self.fuse8 = NormPReLU(128 + 128)
        self.context = context

        width = max(num_classes, 5)  # an ESP block has five arms
        skip_channels = 16 if decoder == "cityscapes" else 19
        self.score8 = nn.Conv2d(context.out_channels if context else 256, width, 1, bias=False)
        self.norm8 = nn.BatchNorm2d(width, eps=NORM_EPS)
        self.up8 = _doubling(width, width)
        self.score4 = nn.Conv2d(131, width, 1, bias=False)
        self.merge4 = NormPReLU(2 * width)
        self.refine4 = ESP(2 * width, width, separable=separable)
        self.up4 = ConvPReLU(_doubling(width, width))
        self.refine2 = ConvPReLU(nn.Conv2d(width + skip_channels, width, 3, padding=1, bias=False))
        self.classifier = _doubling(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        image2 = F.avg_pool2d(x, 3, stride=2, padding=1)
        image4 = F.avg_pool2d(image2, 3, stride=2, padding=1)
        stem = self.stem(x)
        features2 = self.fuse2(stem, image2)
        down4 = self.down4(features2)
        features4 = self.fuse4(self.blocks4(down4), down4, image4)
        down8 = self.down8(features4)
        features8 = self.fuse8(down8, self.blocks8(down8))
        if self.context is not None:
            features8 = self.context(features8)

        up = self.up8(self.norm8(self.score8(features8)))
        up = up[:, :, : image4.shape[2], : image4.shape[3]]
        y = self.refine4(self.merge4(self.score4(features4), up))
        y = self.up4(y, size=(stem.shape[2], stem.shape[3]))
        y = self.refine2(y, stem if self.decoder == "cityscapes" else features2)
        return self.classifier(y)[:, :, : x.shape[2], : x.shape[3]]

    def logits(self, x: Tensor) -> Tensor:
        """The same as `forward`: this decoder ends at the input's size."""
        return self(x)


def espnet(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    p: int = 2,
    q: int = 8,
    decoder: Decoder = "cityscapes",
) -> ESPNet:
    """The original ESPNet.

    Args:
        num_classes: channels of the logits.
        pretrained_backbone: must be False, since the encoder is the model's own.
        p: residual ESP blocks at stride 4.
        q: residual ESP blocks at stride 8.
        decoder: which of the authors' two decoders. The last skip of "cityscapes" is the stem's 16
            channels; that of "camvid" has the half-size image too.
    """
    _refuse_pretrained("espnet", pretrained_backbone)
    return ESPNet(num_classes, p, q, decoder)


def espnet_dbaspp(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    p: int = 2,
    q: int = 8,
    decoder: Decoder = "cityscapes",
    context: Context = "dbaspp",
    context_norm: bool | None = None,
    rates: list[int] | None = None,
) -> ESPNet:
    """ESPNet with depthwise-separable arms and a context module. See `espnet` for the first options.

    Args:
        context: DB-ASPP, one of the contexts that the paper compares it with, or "none".
        context_norm: BatchNorm in the context module. By default all but "dbaspp" have it.
        rates: dilations of the context's layers, in place of its own.
    """
    _refuse_pretrained("espnet_dbaspp", pretrained_backbone)
    if context == "none":
        if context_norm is not None or rates is not None:
            raise InputError("espnet_dbaspp: context_norm and rates need a context other than none")
        return ESPNet(num_classes, p, q, decoder, separable=True)
    if context not in CONTEXTS:
        raise InputError(
            f"espnet_dbaspp: context must be {', '.join(CONTEXTS)} or none, got {context!r}"
        )
    options = dict(CONTEXTS[context])
    if context_norm is not None:
        options["norm"] = context_norm
    if rates is not None:
        if not rates or min(rates) < 1:
            raise InputError(f"espnet_dbaspp: rates must be positive integers, got {rates}")
        options["rates"] = rates
    return ESPNet(num_classes, p, q, decoder, separable=True, context=DBASPP(256, **options))


def _doubling(in_channels: int, out_channels: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2, bias=False)


def _refuse_pretrained(name: str, pretrained_backbone: bool | str) -> None:
    if pretrained_backbone:
        raise InputError(
            f"{name} has no separate backbone, so pretrained_backbone must be false; "
            "`mbaops import espnet` reads the authors' trained weights"
        )
