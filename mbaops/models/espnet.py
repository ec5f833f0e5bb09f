"""ESPNet (Mehta et al., 2018), and its improved form with DB-ASPP (Jin et al., 2021)."""

from typing import Any, Literal

from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.fusion import run_narrow
from mbaops.models.network import Network
from mbaops.nn._fused.networks import halve, prepare_image
from mbaops.nn.dbaspp import DBASPP
from mbaops.nn.esp import ESP, ESPStage
from mbaops.nn.norm_act import norm_act
from mbaops.nn.prelu_layers import NORM_EPS, ConvPReLU, NormPReLU
from mbaops.ops.checks import check_map

Decoder = Literal["cityscapes", "camvid"]
Context = Literal["dbaspp", "denseaspp", "densenet", "aspp", "none"]

# The paper's context ablation, as arguments of DBASPP.
CONTEXTS: dict[str, dict[str, Any]] = {
    "dbaspp": {"rates": (1, 2, 5, 9), "dense": True, "norm": False},
    "denseaspp": {"rates": (3, 6, 12, 18), "dense": True, "norm": True},
    "densenet": {"rates": (1, 1, 1, 1), "dense": True, "norm": True},
    "aspp": {"rates": (1, 6, 12, 18), "dense": False, "norm": True},
}


class ESPNet(Network):
    """The encoder and decoder. A child's name ends in the stride of the map that it works on."""

    def __init__(
        self,
        num_classes: int,
        p: int = 2,
        q: int = 8,
        decoder: Decoder = "cityscapes",
        separable: bool = False,
        context: DBASPP | None = None,
        decoder_width: int | None = None,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        if min(num_classes, p, q) < 1:
            raise InputError(
                f"ESPNet: num_classes, p and q must be at least 1, got {num_classes}, {p} and {q}"
            )
        if decoder not in ("cityscapes", "camvid"):
            raise InputError(f"ESPNet: decoder must be cityscapes or camvid, got {decoder!r}")
        self.decoder, self.in_channels = decoder, in_channels

        self.stem = ConvPReLU(nn.Conv2d(in_channels, 16, 3, stride=2, padding=1, bias=False))
        self.fuse2 = NormPReLU(16 + in_channels)
        self.down4 = ESP(16 + in_channels, 64, stride=2, separable=separable)
        self.blocks4 = ESPStage(*(ESP(64, separable=separable) for _ in range(p)))
        self.fuse4 = NormPReLU(64 + 64 + in_channels)
        self.down8 = ESP(128 + in_channels, 128, stride=2, separable=separable)
        self.blocks8 = ESPStage(*(ESP(128, separable=separable) for _ in range(q)))
        self.fuse8 = NormPReLU(128 + 128)
        self.context: nn.Module | None = context

        # An ESP block has five arms.
        self.decoder_width = width = max(decoder_width or num_classes, 5)
        skip_channels = 16 if decoder == "cityscapes" else 16 + in_channels
        self.score8 = nn.Conv2d(context.out_channels if context else 256, width, 1, bias=False)
        self.norm8 = nn.BatchNorm2d(width, eps=NORM_EPS)
        self.up8 = _doubling(width, width)
        self.score4 = nn.Conv2d(128 + in_channels, width, 1, bias=False)
        self.merge4 = NormPReLU(2 * width)
        self.refine4 = ESP(2 * width, width, separable=separable)
        self.up4 = ConvPReLU(_doubling(width, width))
        self.refine2 = ConvPReLU(nn.Conv2d(width + skip_channels, width, 3, padding=1, bias=False))
        self.classifier = _doubling(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the size of `x`, in NCHW whatever its memory format."""
        check_map("ESPNet", "x", x)
        if x.shape[1] != self.in_channels:
            raise ValueError(
                f"ESPNet: x must have {self.in_channels} channels, got shape {tuple(x.shape)}"
            )
        # Each step rebinds `y`, so that inference frees a map as soon as nothing needs it.
        skip2, skip4, y = self._encode(prepare_image(x))
        if self.context is None:
            y = run_narrow(self.score8, [y], self.norm8)
        elif isinstance(self.context, DBASPP):
            y = norm_act(self.context.project(y, self.score8), self.norm8)
        else:
            y = run_narrow(self.score8, [self.context(y)], self.norm8)
        y = run_narrow(self.up8, [y], size=skip4.shape[2:])
        y = self.refine4(self.merge4(skip4, y))
        y = self.refine2(self.up4(y, size=skip2.shape[2:]), skip2)
        del skip2, skip4
        return run_narrow(self.classifier, [y], size=x.shape[2:])

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The decoder's skips at strides 2 and 4, and the features at stride 8."""
        image = halve(x)
        skip2 = self.stem(x)
        y = self.fuse2(skip2, image)
        if self.decoder == "camvid":
            skip2 = y
        y = self.down4(y)
        y = self.fuse4(self.blocks4(y), y, halve(image))
        skip4 = run_narrow(self.score4, [y])
        y = self.down8(y)
        return skip2, skip4, self.fuse8(y, self.blocks8(y))


def espnet(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    p: int = 2,
    q: int = 8,
    decoder: Decoder = "cityscapes",
    decoder_width: int | None = None,
    in_channels: int = 3,
) -> ESPNet:
    """The original ESPNet.

    Args:
        num_classes: channels of the logits.
        pretrained_backbone: must be False, since the encoder is the model's own.
        p: residual ESP blocks at stride 4.
        q: residual ESP blocks at stride 8.
        decoder: which of the authors' two decoders. The last skip of "cityscapes" is the stem's 16
            channels; that of "camvid" has the half-size image too.
        decoder_width: channels of the decoder, at least 5. By default it has one for each class.
        in_channels: bands of the images.
    """
    _refuse_pretrained("espnet", pretrained_backbone)
    return ESPNet(num_classes, p, q, decoder, decoder_width=decoder_width, in_channels=in_channels)


def espnet_dbaspp(
    num_classes: int,
    pretrained_backbone: bool | str = False,
    p: int = 2,
    q: int = 8,
    decoder: Decoder = "cityscapes",
    context: Context = "dbaspp",
    context_norm: bool | None = None,
    rates: list[int] | None = None,
    decoder_width: int | None = None,
    in_channels: int = 3,
) -> ESPNet:
    """ESPNet with separable arms and a context module. `espnet` describes the other options.

    Args:
        context: DB-ASPP, one of the contexts that the paper compares it with, or "none".
        context_norm: BatchNorm in the context module. By default all but "dbaspp" have it.
        rates: dilations of the context's layers, in place of its own.
    """
    _refuse_pretrained("espnet_dbaspp", pretrained_backbone)
    if context == "none":
        if context_norm is not None or rates is not None:
            raise InputError("espnet_dbaspp: context_norm and rates need a context other than none")
        return ESPNet(
            num_classes,
            p,
            q,
            decoder,
            separable=True,
            decoder_width=decoder_width,
            in_channels=in_channels,
        )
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
    module = DBASPP(256, **options)
    return ESPNet(
        num_classes,
        p,
        q,
        decoder,
        separable=True,
        context=module,
        decoder_width=decoder_width,
        in_channels=in_channels,
    )


def _doubling(in_channels: int, out_channels: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2, bias=False)


def _refuse_pretrained(name: str, pretrained_backbone: bool | str) -> None:
    if pretrained_backbone:
        raise InputError(
            f"{name} has no separate backbone, so pretrained_backbone must be false; "
            "`mbaops import espnet` reads the authors' trained weights"
        )
