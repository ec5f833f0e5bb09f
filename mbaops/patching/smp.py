"""Blocks of segmentation_models.pytorch (smp) that call functions, which no `Plan` can hold."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import _compat, fusion
from mbaops.fusion.matcher import Excitation
from mbaops.patching.base import Patch, library_base, require_methods_of, runs_on_kernels


def _is_smps(module: nn.Module, name: str) -> bool:
    if base := library_base(module, "segmentation_models_pytorch", name):
        require_methods_of(base, module, "forward")
    return base is not None


class PatchedMBConv(Patch):
    """The block of the encoders named "efficientnet-b0" and so on."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        known = _is_smps(module, "MBConvBlock") and _compat.mbconv_layers(module)
        return "inverted residual block" if known else None

    def forward(self, inputs: Tensor, drop_connect_rate: float | None = None) -> Tensor:
        found = _compat.mbconv_layers(self) if runs_on_kernels(inputs) else None
        if found is None:
            return super().forward(inputs, drop_connect_rate)
        first, gate, last, adds = found
        layers = [*first, Excitation(*[*gate, torch.sigmoid]) if gate else None, *last]
        if not (adds and self.training and drop_connect_rate):
            return fusion.run([*layers, fusion.Add(inputs if adds else None)], inputs, True)
        drop = sys.modules[super().forward.__module__].drop_connect
        return drop(fusion.run(layers, inputs, True), drop_connect_rate, True) + inputs


class PatchedMerge(Patch):
    """FPN's sum of its levels. smp stacks them first, which is very slow on NHWC maps."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        return "sum of maps, without stacking them" if _is_smps(module, "MergeBlock") else None

    def forward(self, x: Any) -> Tensor:
        alike = len(x) > 1 and all([runs_on_kernels(m) and m.shape == x[0].shape for m in x])
        # Stock rounds a sum in a half type only once.
        if not (self.policy == "add" and alike and {m.dtype for m in x} == {torch.float32}):
            return super().forward(x)
        total = x[0] + x[1]
        for level in x[2:]:
            total += level
        return total
