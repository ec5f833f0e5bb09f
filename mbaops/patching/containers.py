"""Modules that call their children in a known order: sequences, and timm's norms and blocks."""

from typing import Any

from torch import Tensor, nn

from mbaops.nn.freeze import fold_norms
from mbaops.nn.norm_act import activation_code
from mbaops.patching.base import (
    Patch,
    Unsuitable,
    library_base,
    require_methods_of,
    runs_on_kernels,
)
from mbaops.patching.chain import (
    NormWithActivation,
    Stage,
    is_inverted_residual,
    is_plain_sequence,
    own_activation,
    run_chain,
    run_norm,
    split_into_stages,
)
from mbaops.reference.activation import NONE, PRELU

# The children that each of timm's blocks calls, in order, before it adds its input.
_TIMM_BLOCKS = {
    "InvertedResidual": (
        "conv_s2d", "bn_s2d", "conv_pw", "bn1", "conv_dw", "bn2", "aa", "se", "conv_pwl", "bn3"
    ),
    "DepthwiseSeparableConv": (
        "conv_s2d", "bn_s2d", "conv_dw", "bn1", "aa", "se", "conv_pw", "bn2"
    ),
}  # fmt: skip


class PatchedSequential(Patch, nn.Sequential):
    """Also covers torchvision's inverted residual blocks, whose body is a sequence."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        if not is_plain_sequence(module) or "forward" in vars(module):
            return None
        children = list(module._modules.values())
        if any(child is None for child in children):
            return None
        stages = split_into_stages(module)  # type: ignore[arg-type]
        if is_inverted_residual(stages):
            return "inverted residual block"
        fused = [stage.layers[-1] for stage in stages if len(stage.layers) > 1 and _gains(stage)]
        if any(layer is child for layer in fused for child in children):
            return "sequence, with its norms and activations fused"
        return None

    def forward(self, input: Any) -> Any:
        return run_chain(self, input) if runs_on_kernels(input) else super().forward(input)

    def frozen(self) -> nn.Module:
        return fold_norms(self, self._modules)


class PatchedNormAct(Patch, NormWithActivation):
    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        base = library_base(module, "timm", "BatchNormAct2d")
        if base is None:
            return None
        require_methods_of(base, module, "forward")
        _require_known_forward(base, ("weight", "bias", "eps", "drop", "act"))
        if type(module.drop) is not nn.Identity:
            raise Unsuitable("dropout between the norm and the activation")
        if activation_code(module.get_submodule("act")) in (None, PRELU):
            raise Unsuitable(f"no fused form of {type(module.act).__name__}")
        return "BatchNorm with its activation"

    def forward(self, x: Tensor) -> Tensor:
        activation = own_activation(self) if runs_on_kernels(x) else None
        return super().forward(x) if activation is None else run_norm(self, activation, x)


class PatchedTimmBlock(Patch):
    has_skip: bool
    drop_path: nn.Module

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        base = library_base(module, "timm", *_TIMM_BLOCKS)
        if base is None or base.__module__ != "timm.models._efficientnet_blocks":
            return None
        require_methods_of(base, module, "forward")
        _require_known_forward(base, (*_TIMM_BLOCKS[base.__name__], "has_skip", "drop_path"))
        return "inverted residual block"

    def forward(self, x: Tensor) -> Tensor:
        if not runs_on_kernels(x):
            return super().forward(x)
        children: dict[str, Any] = self._modules
        out = run_chain([children[name] for name in self._layer_names()], x)
        return self.drop_path(out) + x if self.has_skip else out

    def frozen(self) -> nn.Module:
        return fold_norms(self, self._layer_names())

    def _layer_names(self) -> tuple[str, ...]:
        names = _TIMM_BLOCKS[
            "InvertedResidual" if hasattr(self, "conv_pwl") else "DepthwiseSeparableConv"
        ]
        return names[2:] if self.conv_s2d is None else names


def _gains(stage: Stage) -> bool:
    return isinstance(stage.conv, Patch) or (stage.norm is not None and stage.activation != NONE)


def _require_known_forward(base: Any, names: tuple[str, ...]) -> None:
    """Compares the attributes that `forward` uses, in order, with those that the patch expects."""
    if base.forward.__code__.co_names[-len(names) :] != names:
        raise Unsuitable(f"{base.__name__} is written differently in this version of timm")
