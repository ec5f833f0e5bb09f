"""Blocks of segmentation_models.pytorch (smp) that call functions, which no `Plan` can hold."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import _compat, fusion
from mbaops.fusion.eligibility import is_unmodified
from mbaops.fusion.matcher import Excitation
from mbaops.fusion.separable import run_separable
from mbaops.fusion.tracing import record_calls
from mbaops.patching.base import Patch, library_base, require_methods_of, runs_on_kernels
from mbaops.patching.resize import whole_factors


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


class PatchedDeepLabDecoder(Patch):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not (
            _is_smps(module, "DeepLabV3PlusDecoder") and (graph := record_calls(module, False))
        ):
            return None
        # Other releases of smp read other maps of the encoder.
        read = [node.args[1] for node in graph.nodes if node.target is operator.getitem]
        return "decoder that convolves before upsampling, on the CPU" if read == [-1, 2] else None

    def forward(self: Any, features: Any) -> Tensor:
        up = self.up
        factors = is_unmodified(up, nn.Upsample, nn.UpsamplingBilinear2d) and whole_factors(up)
        if not (factors and runs_on_kernels(features[-1])):
            return super().forward(features)
        context, skip, out = self.aspp(features[-1]), self.block1(features[2]), None
        if skip.shape[2:] == (context.shape[2] * factors[0], context.shape[3] * factors[1]):
            out = run_separable(self.block2, context, skip, bool(up.align_corners))
        return self.block2(torch.cat([up(context), skip], 1)) if out is None else out
