"""Bilinear `nn.Upsample` layers."""

from typing import Any

from torch import Tensor, nn

from mbaops.ops.resize import resize
from mbaops.patching.base import Patch, Unsuitable, require_methods_of, runs_on_kernels

_LARGEST_FACTOR = 32


class PatchedUpsample(Patch, nn.Upsample):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.Upsample) or module.mode != "bilinear":
            return None
        require_methods_of(nn.Upsample, module, "forward")
        if whole_factors(module) is None:
            raise Unsuitable("does not enlarge by whole factors up to 32")
        return "bilinear upsampling, on the CPU"

    def forward(self, input: Tensor) -> Tensor:
        if runs_on_kernels(input) and (factors := whole_factors(self)):
            size = input.shape[2] * factors[0], input.shape[3] * factors[1]
            return resize(input, size, bool(self.align_corners))
        return super().forward(input)


def whole_factors(layer: nn.Upsample) -> list[int] | None:
    """At other factors, the positions sampled do not follow from the two sizes alone."""
    factors: Any = layer.scale_factor
    if layer.mode != "bilinear" or layer.size is not None or factors is None:
        return None
    factors = factors if isinstance(factors, (tuple, list)) else (factors, factors)
    # Comparing, unlike int(), also fixes a factor that torch.compile has made symbolic.
    whole = [n for factor in factors for n in range(1, _LARGEST_FACTOR + 1) if factor == n]
    return whole if len(whole) == len(factors) == 2 else None
