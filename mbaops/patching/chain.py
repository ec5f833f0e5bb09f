"""Runs layers that follow each other, fusing convolution, BatchNorm and activation.

The layers are read anew at every call. One that has gained a hook, or has been replaced by
something unknown, is simply called.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from mbaops.nn.freeze import folded_parameters
from mbaops.nn.norm_act import activation_code, batch_norm_tail
from mbaops.nn.plain import is_depthwise, is_observed, is_pointwise, is_same_3x3, stock_type
from mbaops.ops.channels_last import in_layout_of, to_channels_last
from mbaops.ops.mrb import mrb
from mbaops.ops.norm_act import norm_act
from mbaops.patching.base import runs_on_kernels
from mbaops.patching.convolution import PatchedConv2d, convolve, has_kernel
from mbaops.reference.activation import HARDSWISH, NONE, PRELU, RELU, activate

# In inference, two passes over a map of fewer elements take less time than setting up a fusion.
_SMALL_MAP = 1 << 17

# Layers of other libraries that take either memory format, and keep it.
_LAYOUT_NEUTRAL = {
    ("torchvision.ops.misc", "SqueezeExcitation"),
    ("timm.models._efficientnet_blocks", "SqueezeExcite"),
}


class NormWithActivation(nn.BatchNorm2d):
    """Marks a BatchNorm that is known to end in its children `drop` and `act`."""


class Stage(NamedTuple):
    """`layers` in turn. With a `conv` or a `norm`, they amount to `activation(norm(conv(x)))`."""

    layers: list[nn.Module]
    conv: nn.Conv2d | None = None
    norm: nn.BatchNorm2d | None = None
    activation: int = NONE


def run_chain(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """Equals calling `layers` in turn on a map that `runs_on_kernels` accepts."""
    if _has_global_hooks():
        return _run_stages([Stage([layer]) for layer in layers], x)
    stages = split_into_stages(layers)
    if not is_inverted_residual(stages):
        return _run_stages(stages, x)
    if _is_mrb(stages):
        return mrb(x, *_folded(stages[0]), *_folded(stages[1]), *_folded(stages[2]))
    if not x.is_cpu or x.is_contiguous(memory_format=torch.channels_last):
        return _run_stages(stages, x)
    # The block's ends are narrow, so the layout that suits its wide middle costs little to enter.
    return in_layout_of(x, _run_stages(stages, to_channels_last(x)))


def split_into_stages(layers: Iterable[nn.Module]) -> list[Stage]:
    """Groups layers, and those of the sequences among them. Identities are left out."""
    stages: list[Stage] = []
    _extend(stages, layers)
    return stages


def is_inverted_residual(stages: Sequence[Stage]) -> bool:
    """Whether these are a 1x1 expansion, a depthwise convolution, maybe a gate, and a 1x1."""
    if len(stages) not in (3, 4) or (len(stages) == 4 and not _is_layout_neutral(stages[2])):
        return False
    expand, depthwise, project = stages[0].conv, stages[1].conv, stages[-1].conv
    if expand is None or depthwise is None or project is None:
        return False
    return (
        is_pointwise(expand)
        and is_pointwise(project)
        and depthwise.groups > max(expand.in_channels, project.out_channels)
    )


def is_plain_sequence(layer: nn.Module) -> bool:
    cls: Any = stock_type(layer)
    return isinstance(layer, nn.Sequential) and cls.forward is nn.Sequential.forward


def own_activation(norm: nn.Module) -> int | None:
    """The activation that a BatchNorm applies itself; None if the kernels cannot do its work."""
    if not isinstance(norm, NormWithActivation):
        return NONE if type(norm) is nn.BatchNorm2d else None
    drop, act = norm._modules["drop"], norm._modules["act"]
    if type(drop) is not nn.Identity or act is None or is_observed(drop) or _has_global_hooks():
        return None
    return _fusable_activation(act)


def run_norm(norm: nn.BatchNorm2d, activation: int, x: Tensor) -> Tensor:
    """`activation(batch_norm(x))`, with the norm's statistics updated as its own call would."""
    if x.numel() < _SMALL_MAP and _can_fold(norm):
        tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
        cudnn = x.is_cuda and torch.backends.cudnn.enabled
        return activate(torch.batch_norm(x, *tensors, False, 0.0, norm.eps, cudnn), activation)
    values = x.numel() // x.shape[1]
    if values == 1:
        return activate(nn.BatchNorm2d.forward(norm, x), activation)
    return norm_act(x, batch_norm_tail(norm, values)._replace(activation=activation))


def _extend(stages: list[Stage], layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        # The last stage can take this layer unless it has ended in an activation.
        conv, norm = stages[-1][1:3] if stages and not stages[-1].activation else (None, None)
        if is_observed(layer):
            stages.append(Stage([layer]))
        elif type(layer) is nn.Identity:
            continue
        elif isinstance(layer, PatchedConv2d) or type(layer) is nn.Conv2d:
            stages.append(Stage([layer], layer))
        elif isinstance(layer, nn.BatchNorm2d) and (code := own_activation(layer)) is not None:
            if conv is not None and norm is None:
                stages[-1] = Stage([conv, layer], conv, layer, code)
            else:
                stages.append(Stage([layer], None, layer, code))
        elif is_plain_sequence(layer):
            _extend(stages, layer)  # type: ignore[arg-type]
        elif (conv is not None or norm is not None) and (code := _fusable_activation(layer)):
            stages[-1] = Stage([*stages[-1].layers, layer], conv, norm, code)
        else:
            stages.append(Stage([layer]))


def _run_stages(stages: Sequence[Stage], x: Any) -> Any:
    is_map = True
    for stage in stages:
        if is_map and (stage.conv is not None or stage.norm is not None):
            x = _run_fused(stage, x)
            continue
        for layer in stage.layers:
            x = layer(x)
        is_map = runs_on_kernels(x)
    return x


def _run_fused(stage: Stage, x: Tensor) -> Tensor:
    layers, conv, norm, activation = stage
    if conv is not None:
        if not (isinstance(conv, PatchedConv2d) and has_kernel(conv, x)):
            x = nn.Conv2d._conv_forward(conv, x, conv.weight, conv.bias)
        elif _folding_pays(stage, conv, x):
            return convolve(conv, x, *_folded(stage), activation)
        else:
            x = convolve(conv, x, conv.weight, conv.bias)
    if norm is not None:
        return run_norm(norm, activation, x)
    return layers[-1](x) if activation else x


def _can_fold(norm: nn.BatchNorm2d | None) -> bool:
    if norm is None:
        return True
    return not (norm.training or torch.is_grad_enabled()) and norm.running_var is not None


def _folding_pays(stage: Stage, conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether the convolution's kernel should do the whole stage's work."""
    if torch.is_grad_enabled() or (conv.groups == 1 and stage.activation not in (NONE, RELU)):
        return False
    if stage.norm is None:
        return True
    # Folding is a pass over the weight in place of one over the output.
    pixels = x.numel() // (x.shape[1] * conv.stride[0] * conv.stride[1])
    taps = conv.in_channels // conv.groups * conv.kernel_size[0] * conv.kernel_size[1]
    return pixels * conv.out_channels >= _SMALL_MAP and pixels > 2 * taps and _can_fold(stage.norm)


def _folded(stage: Stage) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one convolution that does the work of the stage's norm too."""
    assert stage.conv is not None
    if stage.norm is None:
        return stage.conv.weight, stage.conv.bias
    return folded_parameters(stage.conv, stage.norm)


def _is_mrb(stages: Sequence[Stage]) -> bool:
    """Whether an inverted residual block is exactly what `mrb` computes."""
    if [stage.activation for stage in stages] != [HARDSWISH, HARDSWISH, NONE]:
        return False
    return (
        is_same_3x3(stages[1].conv)
        and is_depthwise(stages[1].conv)
        and all(type(stage.layers[0].weight) is nn.Parameter for stage in stages)
        and all(_can_fold(stage.norm) for stage in stages)
    )


def _fusable_activation(layer: nn.Module) -> int | None:
    code = activation_code(layer)
    return None if code == PRELU else code


def _is_layout_neutral(stage: Stage) -> bool:
    layer = stage.layers[0]
    known = (type(layer).__module__, type(layer).__name__) in _LAYOUT_NEUTRAL
    return known and not is_observed(layer)


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
