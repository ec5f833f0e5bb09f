"""Modules that call their children in a known order: sequences, and libraries' norms and blocks."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import _compat, fusion
from mbaops.fusion.bottleneck import is_bottleneck
from mbaops.fusion.eligibility import is_sequence, stock_type
from mbaops.fusion.matcher import Group, layers_inside, match
from mbaops.fusion.plan import Plan, trace
from mbaops.patching.base import (
    Patch,
    Unsuitable,
    library_base,
    require_methods_of,
    runs_on_kernels,
)

#: The attribute that holds a block's `Plan`.
PLAN = "mbaops_plan"


def _describe(groups: list[Group], kind: str) -> str:
    fused = f"{kind}, with its norms and activations fused"
    return "inverted residual block" if is_bottleneck(groups) else fused


class PatchedSequential(Patch, nn.Sequential):
    """This also covers torchvision's inverted residual blocks, whose body is a sequence."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        children = list(_compat.children_of(module).values())
        if not is_sequence(module) or "forward" in vars(module) or None in children:
            return None
        groups, apart = match(children), [group for child in children for group in match([child])]
        joined = any(g.norm is not None or isinstance(g.conv, Patch) for g in groups)
        if is_bottleneck(groups) or (joined and len(groups) < len(apart)):
            return _describe(groups, "sequence")
        return None

    def forward(self, input: Any) -> Any:
        return fusion.run(self, input, True) if runs_on_kernels(input) else super().forward(input)


class PatchedNormAct(Patch, nn.BatchNorm2d):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not (isinstance(module, nn.BatchNorm2d) and _compat.is_norm_act(type(module))):
            return None
        require_methods_of(type(module), module, "forward")
        _, *apart = match([nn.BatchNorm2d(1), *layers_inside(module)])
        if apart:
            raise Unsuitable(f"no fused form of {type(apart[0].called).__name__}")
        return "BatchNorm with its activation"

    def forward(self, x: Tensor) -> Tensor:
        # A hook on this norm is why it was called, and the matcher would only call it again.
        if runs_on_kernels(x) and not _compat.is_hooked(self):
            return fusion.run([self], x, True)
        return self.unpatched_class.forward(self, x)


def is_timm_extractor(module: nn.Module) -> bool:
    """Whether timm built this with ``features_only``."""
    features = getattr(module, "feature_info", None)
    return stock_type(module).__module__.startswith("timm.") and hasattr(features, "channels")


def _is_torchvisions_residual_block(module: nn.Module) -> bool:
    names = "BasicBlock", "Bottleneck", "InvertedResidual", "MBConv"
    return type(module) is library_base(module, "torchvision", *names)


class PatchedTimmBlock(Patch):
    """A block or feature extractor of timm's with a BatchNorm, or a block of torchvision's."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        is_block = type(module).__module__.startswith("timm.") and not hasattr(
            module, "forward_features"
        )
        is_block = is_block or _is_torchvisions_residual_block(module)
        holds_norm = any(
            isinstance(part, (nn.BatchNorm2d, nn.SyncBatchNorm)) for part in module.modules()
        )
        if not (is_block and holds_norm and list(module.children())) or is_sequence(module):
            return None
        require_methods_of(type(module), module, "forward")
        if (plan := trace(module)) is None:
            return "feature extractor" if is_timm_extractor(module) else None
        setattr(module, PLAN, plan)
        longest = max(plan.steps, key=lambda step: len(step.layers))
        return _describe(match(plan.layers(longest, module, [None] * len(plan.steps))), "block")

    def plan(self) -> Plan | None:
        """None once the block has been changed so that its own ``forward`` has to run."""
        plan = self.__dict__.get(PLAN)
        return plan if plan is not None and plan.holds_for(self) else None

    def forward(self, x: Any) -> Any:
        plan = self.plan() if runs_on_kernels(x) else None
        if plan is None:
            return super().forward(x)
        out = plan.run(self, x)
        return (
            [self._one_map(f) for f in out]
            if isinstance(plan.result, list) and "concat" in plan.flags
            else out
        )

    def _one_map(self, feature: Any) -> Tensor:
        """What an extractor returns for a stage that gives several maps, which no trace shows."""
        if not isinstance(feature, (tuple, list)):
            return feature
        return torch.cat(feature, 1) if self.concat else feature[0]

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """torch's ``convert_sync_batchnorm`` adds each child anew, with norms that skip `act`."""
        for norm in module.modules() if isinstance(module, nn.Module) else ():
            if type(norm) is nn.SyncBatchNorm and hasattr(norm, "act"):
                norm.__class__ = import_module("timm.layers").SyncBatchNormAct
        super().add_module(name, module)
