"""Runs layers that follow each other, fusing convolution, BatchNorm and activation.

The layers are read anew at every call. One that has gained a hook, or has been replaced by
something unknown, is simply called.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from mbaops.nn.dense_conv import stock_type
from mbaops.nn.freeze import norm_as_affine
from mbaops.nn.norm_act import activation_code, tail_of
from mbaops.ops.channels_last import in_layout_of, to_channels_last
from mbaops.ops.mrb import mrb
from mbaops.ops.norm_act import norm_act
from mbaops.patching.base import runs_on_kernels
from mbaops.patching.convolution import PatchedConv2d, convolve, fuses_activation, has_kernel
from mbaops.reference.activation import HARDSWISH, NONE

# Layers of other libraries that take either memory format, and keep it.
_LAYOUT_NEUTRAL = {
    ("torchvision.ops.misc", "SqueezeExcitation"),
    ("timm.models._efficientnet_blocks", "SqueezeExcite"),
}


class NormWithActivation(nn.BatchNorm2d):
    """Marks a BatchNorm that is known to end in its children `drop` and `act`."""

    drop: nn.Module
    act: nn.Module


class Stage(NamedTuple):
    """`layers` in turn. They amount to `act(norm(conv(x)))`, unless all three of those are None."""

    layers: list[nn.Module]
    conv: nn.Conv2d | None = None
    norm: nn.BatchNorm2d | None = None
    act: nn.Module | None = None


def run_chain(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """Equals calling `layers` in turn on the map `x`."""
    stages = split_into_stages(layers)
    if not is_inverted_residual(stages):
        return _run_stages(stages, x)
    if _matches_mrb(stages, x):
        return mrb(x, *(operand for stage in stages for operand in _folded(stage)))
    if not x.is_cpu:
        return _run_stages(stages, x)
    # The block's ends are narrow, so the layout that suits its wide middle costs little to enter.
    return in_layout_of(x, _run_stages(stages, to_channels_last(x)))


def split_into_stages(layers: Iterable[nn.Module]) -> list[Stage]:
    stages: list[Stage] = []
    for layer in _flattened(layers):
        last = stages[-1] if stages and stages[-1].act is None else Stage([])
        if _is_observed(layer):
            stages.append(Stage([layer]))
        elif isinstance(layer, PatchedConv2d):
            stages.append(Stage([layer], conv=layer))
        elif isinstance(layer, nn.BatchNorm2d) and is_known_norm(layer):
            act = layer.act if isinstance(layer, NormWithActivation) else None
            if last.conv is not None and last.norm is None:
                stages[-1] = Stage([*last.layers, layer], last.conv, layer, act)
            else:
                stages.append(Stage([layer], None, layer, act))
        elif (last.conv is not None or last.norm is not None) and activation_code(layer):
            stages[-1] = Stage([*last.layers, layer], last.conv, last.norm, layer)
        else:
            stages.append(Stage([layer]))
    return stages


def is_known_norm(norm: nn.BatchNorm2d) -> bool:
    if isinstance(norm, NormWithActivation):
        return _is_identity(norm.drop)
    return type(norm) is nn.BatchNorm2d


def is_inverted_residual(stages: Sequence[Stage]) -> bool:
    """Whether these are a 1x1 expansion, a depthwise convolution, maybe a gate, and a 1x1."""
    if len(stages) not in (3, 4) or (len(stages) == 4 and not _is_layout_neutral(stages[2])):
        return False
    expand, depthwise, project = stages[0].conv, stages[1].conv, stages[-1].conv
    if expand is None or depthwise is None or project is None:
        return False
    return (
        _is_pointwise(expand)
        and _is_pointwise(project)
        and depthwise.groups > max(expand.in_channels, project.out_channels)
    )


def run_norm(norm: nn.BatchNorm2d, act: nn.Module | None, x: Tensor) -> Tensor:
    """`act(batch_norm(x))` in one op; the activation is called as it is if the op lacks it."""
    if act is not None and (_is_observed(act) or activation_code(act) is None):
        return act(norm_act(x, tail_of(norm, None, x.shape)))
    return norm_act(x, tail_of(norm, act, x.shape))


def has_statistics(norm: nn.BatchNorm2d, x: Tensor) -> bool:
    """False for a batch of one value a channel, where PyTorch's own error is the right answer."""
    return not norm.training or x.numel() > x.shape[1]


def _run_stages(stages: Sequence[Stage], x: Any) -> Any:
    for stage in stages:
        x = _run_stage(stage, x)
    return x


def _run_stage(stage: Stage, x: Any) -> Any:
    layers, conv, norm, act = stage
    if conv is not None and runs_on_kernels(x):
        code = None if act is not None and _is_observed(act) else activation_code(act)
        if has_kernel(conv, x) and fuses_activation(conv, code) and _folding_pays(stage, x):
            return convolve(conv, x, *_folded(stage), code or NONE)
        x, layers = conv(x), layers[1:]
    if norm is not None and runs_on_kernels(x) and has_statistics(norm, x):
        return run_norm(norm, act, x)
    for layer in layers:
        x = layer(x)
    return x


def _can_fold(stage: Stage) -> bool:
    norm = stage.norm
    if norm is None:
        return True
    return not norm.training and norm.running_var is not None and not torch.is_grad_enabled()


def _folding_pays(stage: Stage, x: Tensor) -> bool:
    """Folding is a pass over the weight in place of one over the output."""
    assert stage.conv is not None
    if torch.is_grad_enabled() or not _can_fold(stage):
        return False
    pixels = x.shape[0] * x.shape[2] * x.shape[3]
    return stage.norm is None or pixels > 2 * stage.conv.weight[0].numel()


def _folded(stage: Stage) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one convolution that does the work of the stage's norm too."""
    assert stage.conv is not None
    weight, bias = stage.conv.weight, stage.conv.bias
    if stage.norm is None:
        return weight, bias
    scale, shift = norm_as_affine(stage.norm)
    if bias is not None:
        shift = shift + bias * scale
    return (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype), shift.to(weight.dtype)


def _matches_mrb(stages: Sequence[Stage], x: Tensor) -> bool:
    """Whether an inverted residual block is exactly what `mrb` computes."""
    if [activation_code(stage.act) for stage in stages] != [HARDSWISH, HARDSWISH, NONE]:
        return False
    conv = stages[1].conv
    assert conv is not None
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode)
    return (
        geometry == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros")
        and has_kernel(conv, x)
        and all(_can_fold(stage) for stage in stages)
        and not any(stage.act is not None and _is_observed(stage.act) for stage in stages)
    )


def _flattened(layers: Iterable[nn.Module]) -> list[nn.Module]:
    flat = []
    for layer in layers:
        if is_plain_sequence(layer) and not _is_observed(layer):
            flat += _flattened(layer)  # type: ignore[arg-type]
        elif not _is_identity(layer):
            flat.append(layer)
    return flat


def is_plain_sequence(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Sequential) and stock_type(layer).forward is nn.Sequential.forward  # type: ignore[attr-defined]


def _is_identity(layer: nn.Module) -> bool:
    return type(layer) is nn.Identity and not _is_observed(layer)


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _is_layout_neutral(stage: Stage) -> bool:
    layer = stage.layers[0]
    return (type(layer).__module__, type(layer).__name__) in _LAYOUT_NEUTRAL and not _is_observed(
        layer
    )


def _is_observed(layer: nn.Module) -> bool:
    """Whether calling `layer` does more than run its class's `forward`."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "forward" in layer.__dict__
    )
