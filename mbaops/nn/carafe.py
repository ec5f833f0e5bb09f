"""CARAFE with its mask predictor."""

from torch import Tensor, nn

from mbaops.ops.carafe import carafe_from_logits, check_window
from mbaops.ops.checks import check_int


class CARAFEPack(nn.Module):
    """Upsampling by content-aware reassembly of features (CARAFE).

    Each new pixel is a weighted sum of a window of the input, with weights predicted from the
    input. It maps (N, channels, H, W) to (N, channels, H * scale_factor, W * scale_factor). The
    arguments and the state dict are those of ``mmcv.ops.CARAFEPack``.

    Args:
        channels: width of the input and the output.
        scale_factor: whole factor by which both sides grow.
        up_kernel: odd side of the window.
        up_group: groups of channels, each with weights of its own.
        encoder_kernel: odd kernel size of the convolution that predicts the weights.
        encoder_dilation: that convolution's dilation.
        compressed_channels: width of that convolution's input.
    """

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
    ) -> None:
        super().__init__()
        self.channels = check_int("CARAFEPack", "channels", channels, 1)
        self.scale_factor = check_int("CARAFEPack", "scale_factor", scale_factor, 1)
        self.up_kernel = check_window("CARAFEPack", "up_kernel", up_kernel)
        self.up_group = check_int("CARAFEPack", "up_group", up_group, 1)
        if channels % up_group:
            raise ValueError(
                f"CARAFEPack: up_group must divide the {channels} channels, got {up_group}"
            )
        self.channel_compressor = nn.Conv2d(channels, compressed_channels, 1)
        self.content_encoder = nn.Conv2d(
            compressed_channels,
            up_group * up_kernel**2 * scale_factor**2,
            check_window("CARAFEPack", "encoder_kernel", encoder_kernel),
            padding=encoder_kernel // 2 * encoder_dilation,
            dilation=encoder_dilation,
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts with nearly uniform masks."""
        nn.init.xavier_uniform_(self.channel_compressor.weight)
        nn.init.normal_(self.content_encoder.weight, std=0.001)
        for conv in (self.channel_compressor, self.content_encoder):
            assert conv.bias is not None
            nn.init.zeros_(conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.content_encoder(self.channel_compressor(x))
        return carafe_from_logits(x, logits, self.up_kernel, self.up_group, self.scale_factor)

    def extra_repr(self) -> str:
        return f"scale_factor={self.scale_factor}, up_kernel={self.up_kernel}"
