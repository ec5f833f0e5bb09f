"""Splits a list of layers into the groups that one kernel can run.

It reads the layers anew at every call, so a hook or a layer that is added later takes effect.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mbaops._compat import (
    drops_paths,
    is_hooked,
    is_norm_act,
    pads_itself,
    parameters_of,
    statistics_of,
)
from mbaops.fusion.eligibility import is_sequence, prepared_of, stock_type
from mbaops.ops.dispatch import autocast, needs_grad
from mbaops.ops.prepared import derived
from mbaops.reference import activation as codes
from mbaops.reference.epilogue import Epilogue

_ACTIVATIONS: dict[type, int] = {
    nn.ReLU: codes.RELU,
    nn.ReLU6: codes.RELU6,
    nn.PReLU: codes.PRELU,
    nn.Hardswish: codes.HARDSWISH,
    nn.SiLU: codes.SILU,
}


def add_reversed(x: Tensor, residual: Tensor) -> Tensor:
    """A sum takes the layout of its first operand."""
    return residual + x


def add_in_place(x: Tensor, residual: Tensor) -> Tensor:
    """The result of ``x += residual``, which keeps the dtype of x."""
    return (x + residual).to(x.dtype)


class Add(NamedTuple):
    """Stands in a list of layers for adding a residual, if that is not None."""

    residual: Tensor | None
    #: How the sum is written, which matters where the operands' dtypes or layouts differ.
    add: Callable[[Tensor, Tensor], Tensor] = torch.add


class Excitation:
    """Stands in a list of layers for squeeze-and-excitation with these layers."""

    def __init__(self, squeeze: Any, activation: Any, excite: Any, sigmoid: Any) -> None:
        self.squeeze, self.activation = squeeze, activation
        self.excite, self.sigmoid = excite, sigmoid

    def __call__(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdim=True)
        return x * self.sigmoid(self.excite(self.activation(self.squeeze(means))))


#: An entry in a list of layers. A number is an activation from `mbaops.reference.activation`.
Layer = nn.Module | Add | Excitation | int | None


class Group(NamedTuple):
    """``activation(norm(conv(x)) + residual)``, any part of which may be absent.

    A group with a layer in ``called`` has nothing else, and is run by calling that layer.
    """

    conv: Any = None
    norm: Any = None
    residual: Tensor | None = None
    activation: int = codes.NONE
    #: PReLU's weight.
    slope: Tensor | None = None
    called: Any = None
    add: Callable[[Tensor, Tensor], Tensor] = torch.add

    def has_fixed_norm(self) -> bool:
        """Whether the norm, if there is one, does not depend on the batch."""
        return self.norm is None or not (self.norm.training or statistics_of(self.norm)[0] is None)

    def conv_epilogue(self) -> Epilogue | None:
        """All that follows the convolution's sums, or None if that takes a pass of its own."""
        weight, bias = parameters_of(self.conv)
        if not self.has_fixed_norm() or (self.norm is not None and needs_grad(bias)):
            return None
        if bias is not None and bias.dtype.itemsize == 2:
            (bias,) = autocast(bias)
        return self.epilogue(weight.shape[int(self.conv.transposed)], bias=bias)

    def epilogue(self, channels: int, values: int = 0, bias: Tensor | None = None) -> Epilogue:
        """The norm and the activation, after a convolution's ``bias``.

        ``values`` is the number for each channel. A single value has no variance, so the running
        statistics then normalise it even in training. Only a fixed norm can follow a bias.
        """
        norm, slope = self.norm, self.slope
        if slope is not None and slope.shape[0] == 1:
            slope = slope.expand(channels)
        if norm is None:
            return Epilogue(None, None, None, bias, slope, 0.0, self.activation)
        (mean, variance), momentum = statistics_of(norm), norm.momentum
        batch_statistics, batches = mean is None, None
        if norm.training and values != 1:  # a branch, since a compiled size is no plain number
            batch_statistics = True
        if batch_statistics and not norm.track_running_stats:
            mean = variance = None
        elif batch_statistics and norm.training:
            batches = norm.num_batches_tracked
            if momentum is None and batches is not None:
                momentum = 1 / (float(batches) + 1)
        if bias is not None:
            # A training step moves the mean, but gives only the count a new version.
            sources = mean, bias, norm.num_batches_tracked
            mean = derived(prepared_of(self.conv), "mean", partial(torch.sub, mean, bias), *sources)
        weight, bias = parameters_of(norm)
        settings = norm.eps, self.activation, batch_statistics, momentum or 0.0, batches
        return Epilogue(mean, variance, weight, bias, slope, *settings)


def _is_other_batch_norm(layer: Any) -> bool:
    """Whether this is a SyncBatchNorm or a norm of timm's, with no processes to synchronise."""
    cls = stock_type(layer)
    if cls is not nn.SyncBatchNorm and not is_norm_act(cls):
        return False
    if not (layer.training and isinstance(layer, nn.SyncBatchNorm)):
        return True
    return not (torch.distributed.is_available() and torch.distributed.is_initialized())


def layers_inside(norm: Any) -> list[nn.Module]:
    """The layers that a norm of timm's calls after normalising."""
    return [norm.drop, norm.act] if is_norm_act(stock_type(norm)) else []


def match(layers: Iterable[Layer], conv: nn.Module | None = None) -> list[Group]:
    """Groups layers, and those of the sequences among them. Identities are left out.

    ``conv`` is a convolution before them that the caller has already found eligible.
    """
    groups: list[dict[str, Any]] = [] if conv is None else [{"conv": conv}]
    _extend(groups, layers, _CLOSED if conv is None else _CONV)
    return [Group(**parts) for parts in groups]


# The parts of a group, in order. A layer joins the last group if it comes after all parts of it.
_CONV, _NORM, _ADD, _CLOSED = range(4)


def _extend(groups: list[dict[str, Any]], layers: Iterable[Any], last: int) -> int:
    """Adds layers to the groups' parts. It takes and returns the last part of the last group."""
    for layer in layers:
        if layer is None or ((cls := stock_type(layer)) is Add and layer.residual is None):
            continue
        if cls is Add:
            last = _join(groups, last, _ADD, residual=layer.residual, add=layer.add)
        elif cls is int:
            last = _join(groups, last, _CLOSED, activation=layer) if layer else last
        elif cls is Excitation or is_hooked(layer):
            last = _join(groups, _CLOSED, _CLOSED, called=layer)
        elif cls is nn.Conv2d:
            last = _join(groups, last, _CONV, conv=layer)
        elif cls in _ACTIVATIONS and last != _CLOSED:
            slope = layer.weight if cls is nn.PReLU else None
            last = _join(groups, last, _CLOSED, activation=_ACTIVATIONS[cls], slope=slope)
        elif cls is nn.BatchNorm2d:
            last = _join(groups, last, _NORM, norm=layer)
        elif _is_other_batch_norm(layer):
            last = _extend(groups, layers_inside(layer), _join(groups, last, _NORM, norm=layer))
        elif is_sequence(layer):
            last = _extend(groups, layer, last)
        elif pads_itself(layer):
            last = _join(groups, last, _CONV, conv=layer)
        elif cls is not nn.Identity and (layer.training or not drops_paths(layer)):
            last = _join(groups, _CLOSED, _CLOSED, called=layer)
    return last


def _join(groups: list[dict[str, Any]], last: int, part: int, **fields: Any) -> int:
    if part > last:
        groups[-1].update(fields)
    else:
        groups.append(fields)
    return part
