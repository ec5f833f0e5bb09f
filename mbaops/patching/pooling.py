"""Global average pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from mbaops import fusion
from mbaops.ops.dispatch import needs_grad
from mbaops.ops.layout import is_nhwc
from mbaops.patching.base import Patch, library_base, require_methods_of, runs_on_kernels

_WHOLE_MAP = (1, (1, 1), [1, 1])


class PatchedImagePooling(Patch):
    """The branch of torchvision's and smp's ASPP that spreads the map's mean over all its pixels.

    Their result is NCHW, which makes concatenating it with NHWC branches slow.
    """

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        for package in ("torchvision", "segmentation_models_pytorch"):
            if base := library_base(module, package, "ASPPPooling"):
                require_methods_of(base, module, "forward")
                return "image pooling, in the layout of its input"
        return None

    def forward(self: Any, x: Tensor) -> Tensor:
        if not (runs_on_kernels(x) and is_nhwc(x)):
            return super().forward(x)
        pooled, size = fusion.run(self, x, True), x.shape[2:]
        if pooled.shape[2:] != (1, 1):
            return nn.functional.interpolate(pooled, size, mode="bilinear")
        spread = pooled.permute(0, 2, 3, 1).expand(-1, *size, -1).permute(0, 3, 1, 2)
        return spread.clone(memory_format=torch.channels_last)


class PatchedGlobalPool(Patch, nn.AdaptiveAvgPool2d):
    """Gives an NHWC map an NHWC gradient.

    Stock's gradient is NCHW in torch 2.14, and adding that to an NHWC one is slow.
    """

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.AdaptiveAvgPool2d) or module.output_size not in _WHOLE_MAP:
            return None
        require_methods_of(nn.AdaptiveAvgPool2d, module, "forward")
        return "global average pool, with a channels-last gradient"

    def forward(self, input: Tensor) -> Tensor:
        applies = runs_on_kernels(input) and is_nhwc(input) and needs_grad(input)
        if not applies or self.output_size not in _WHOLE_MAP:
            return super().forward(input)
        means = input.permute(0, 2, 3, 1).mean((1, 2), keepdim=True)
        return means.permute(0, 3, 1, 2).clone()  # stock's result is no view either
