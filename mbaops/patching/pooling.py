"""Global average pooling."""

from torch import Tensor, nn

from mbaops.ops.dispatch import needs_grad
from mbaops.ops.layout import is_nhwc
from mbaops.patching.base import Patch, require_methods_of, runs_on_kernels

_WHOLE_MAP = (1, (1, 1), [1, 1])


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
