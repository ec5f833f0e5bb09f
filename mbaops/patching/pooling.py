"""Global average pooling."""

from torch import Tensor, nn

from mbaops.ops.dispatch import is_channels_last, needs_grad
from mbaops.patching.base import Patch, require_methods_of, runs_on_kernels

_WHOLE_MAP = (1, (1, 1), [1, 1])


class PatchedGlobalPool(Patch, nn.AdaptiveAvgPool2d):
    """In torch 2.14 stock's gradient is NCHW, which slows each sum with a channels-last one."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.AdaptiveAvgPool2d) or module.output_size not in _WHOLE_MAP:
            return None
        require_methods_of(nn.AdaptiveAvgPool2d, module, "forward")
        return "global average pool, with a channels-last gradient"

    def forward(self, input: Tensor) -> Tensor:
        applies = runs_on_kernels(input) and is_channels_last(input) and needs_grad(input)
        if not applies or self.output_size not in _WHOLE_MAP:
            return super().forward(input)
        return input.permute(0, 2, 3, 1).mean((1, 2), keepdim=True).permute(0, 3, 1, 2)
