"""Wide linear layers, such as the pointwise layers of ConvNeXt's blocks."""

from torch import Tensor, nn

from mbaops import fusion
from mbaops.patching.base import (
    Patch,
    Unsuitable,
    library_base,
    require_methods_of,
    require_plain_weight,
)
from mbaops.selection.defaults.dense import is_wide_linear


class PatchedLinear(Patch, nn.Linear):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.Linear):
            return None
        # timm's subclass differs only under TorchScript.
        require_methods_of(library_base(module, "timm", "Linear") or nn.Linear, module, "forward")
        require_plain_weight(module)
        if not is_wide_linear(module.in_features, module.out_features):
            raise Unsuitable("stock PyTorch is as fast at this width")
        return "linear layer, on the CPU"

    def forward(self, input: Tensor) -> Tensor:
        return fusion.run_linear(self, input)
