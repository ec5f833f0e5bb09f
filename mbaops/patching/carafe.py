"""mmcv's CARAFE layers, recognised by name so that mmcv is never imported."""

from torch import Tensor, nn

from mbaops.ops.carafe import carafe, carafe_from_logits
from mbaops.patching.base import Patch, library_base, require_methods_of


class PatchedCARAFE(Patch):
    kernel_size: int
    group_size: int
    scale_factor: int

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        base = library_base(module, "mmcv", "CARAFE", "CARAFENaive")
        if base is None:
            return None
        require_methods_of(base, module, "forward")
        return "mmcv CARAFE"

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)


class PatchedCARAFEPack(Patch):
    channel_compressor: nn.Module
    content_encoder: nn.Module
    up_kernel: int
    up_group: int
    scale_factor: int

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        base = library_base(module, "mmcv", "CARAFEPack")
        if base is None:
            return None
        require_methods_of(base, module, "forward", "kernel_normalizer", "feature_reassemble")
        return "mmcv CARAFEPack"

    def forward(self, x: Tensor) -> Tensor:
        logits = self.content_encoder(self.channel_compressor(x))
        return carafe_from_logits(x, logits, self.up_kernel, self.up_group, self.scale_factor)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)
