"""Depthwise and dense convolutions."""

from torch import Tensor, nn

from mbaops import _compat, fusion
from mbaops.fusion.eligibility import geometry_of, is_depthwise
from mbaops.patching.base import Patch, Unsuitable, require_methods_of, require_plain_weight
from mbaops.selection.defaults.dense import is_patched_conv


class PatchedConv2d(Patch, nn.Conv2d):
    stock_class = nn.Conv2d

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not isinstance(module, nn.Conv2d):
            return None
        require_methods_of(nn.Conv2d, module, *_compat.CONV_METHODS)
        require_plain_weight(module)
        if geometry_of(module) is None:
            raise Unsuitable(
                f"padding mode {module.padding_mode!r} with padding {module.padding!r}"
            )
        if module.groups > 1 and is_depthwise(module):
            return "depthwise convolution"
        if module.groups > 1:
            raise Unsuitable("grouped, but not one filter for each channel")
        if not is_patched_conv(module.weight.shape, module.stride):
            raise Unsuitable("stock PyTorch is as fast at this kernel size, stride and width")
        return "dense {}x{} convolution, on the CPU".format(*module.kernel_size)

    def forward(self, input: Tensor) -> Tensor:
        return fusion.run_conv(self, input)


class PatchedSameConv2d(Patch, nn.Conv2d):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not _compat.pads_itself(module):
            return None
        require_methods_of(type(module), module, "forward")
        require_plain_weight(module)
        return 'convolution with "same" padding'

    def forward(self, x: Tensor) -> Tensor:
        return fusion.run_conv(self, x)
