"""Wide linear layers, such as the pointwise layers of ConvNeXt's blocks."""

import torch
from torch import Tensor, nn

from mbaops.ops.linear import gemm_wins, linear
from mbaops.patching.base import Patch, Unsuitable, require_methods_of, require_plain_weight

_LEAST_WIDTH = 32


class PatchedLinear(Patch, nn.Linear):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.Linear):
            return None
        require_methods_of(nn.Linear, module, "forward")
        require_plain_weight(module)
        if min(module.in_features, module.out_features) < _LEAST_WIDTH:
            raise Unsuitable("stock PyTorch is as fast at this width")
        return "linear layer, on the CPU"

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and self._kernel_wins(input):
            return linear(input, self.weight, self.bias)
        return super().forward(input)

    def _kernel_wins(self, x: Tensor) -> bool:
        dense = x.is_cpu and x.layout == torch.strided and not x.is_nested
        rows = x.numel() // self.in_features
        return dense and gemm_wins(x, rows, self.out_features, self.in_features)
