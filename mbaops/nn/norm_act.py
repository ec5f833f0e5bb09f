"""Runs real BatchNorm and activation modules through the fused op."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mbaops.nn.plain import is_plain
from mbaops.ops import norm_act as fused
from mbaops.reference import activation as codes
from mbaops.reference.norm_act import NormAct, concatenate

Activation = nn.Module | int | None

#: Stock norms and activations are through with a map of this size before our call has begun.
FEW_VALUES = 1 << 15

_CODES: dict[type, int] = {
    nn.Identity: codes.NONE,
    nn.ReLU: codes.RELU,
    nn.ReLU6: codes.RELU6,
    nn.PReLU: codes.PRELU,
    nn.Hardswish: codes.HARDSWISH,
    nn.SiLU: codes.SILU,
}


def activation_code(act: Activation) -> int | None:
    """The kernels' number for an activation; None if they lack it."""
    if not isinstance(act, nn.Module):
        return codes.NONE if act is None else act
    return _CODES[type(act)] if is_plain(act, *_CODES) else None


def batch_norm_tail(norm: nn.BatchNorm2d | nn.SyncBatchNorm, values: int) -> NormAct:
    """What one call of `norm` does to a map with `values` per channel. Counts that batch.

    A single value has no variance, so the running statistics normalise it, even in training.
    """
    mean, variance, momentum = norm.running_mean, norm.running_var, norm.momentum
    batch_statistics = mean is None or (norm.training and bool(values != 1))
    if batch_statistics and not norm.track_running_stats:
        mean = variance = None
    elif batch_statistics and norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    return NormAct(
        mean,
        variance,
        norm.weight,
        norm.bias,
        None,
        norm.eps,
        codes.NONE,
        batch_statistics,
        momentum or 0.0,
    )


def fuses(norm: nn.Module | None, act: Activation) -> bool:
    """Whether the kernels can stand in for both modules."""
    if activation_code(act) is None:
        return False
    if norm is None or is_plain(norm, nn.BatchNorm2d):
        return True
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_plain(norm, nn.SyncBatchNorm) and not (norm.training and distributed)


def tail_of(norm: nn.Module | None, act: Activation, shape: Sequence[int]) -> NormAct:
    """One call of modules that `fuses` accepts, on a map of `shape`."""
    tail = NormAct()
    if isinstance(norm, (nn.BatchNorm2d, nn.SyncBatchNorm)):
        tail = batch_norm_tail(norm, shape[0] * shape[2] * shape[3])
    slope: Tensor | None = act.weight if isinstance(act, nn.PReLU) else None
    if slope is not None and slope.shape[0] == 1:
        slope = slope.expand(shape[1])
    return NormAct(*tail[:4], slope, tail.eps, activation_code(act) or codes.NONE, *tail[7:])


def norm_act(
    x: Tensor | Sequence[Tensor],
    norm: nn.Module | None,
    act: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`act(norm(cat(x, dim=1)) + residual)`, fused as far as the modules allow.

    Args:
        x: a map, or several.
        norm: a `BatchNorm2d` in any mode and with any options. Any other module, one with hooks,
            and a `SyncBatchNorm` that has to synchronise, is called as it is.
        act: an activation module, or a number from `mbaops.reference.activation`. One that the
            kernels lack is called as it is.
        residual: added before the activation.
    """
    if norm is not None and not fuses(norm, None):
        x, norm = norm(concatenate(x)), None
    parts = fused.check_parts("norm_act", x)
    shape = fused.joined_shape(parts)
    if residual is not None and (residual.dtype != parts[0].dtype or residual.shape != shape):
        # The sum promotes or broadcasts.
        return norm_act(norm_act(parts, norm) + residual, None, act)
    if isinstance(act, nn.Module) and activation_code(act) is None:
        return act(norm_act(parts, norm, None, residual))
    if norm is None and residual is None and activation_code(act) == codes.NONE:
        return concatenate(parts)
    return fused.norm_act_of_parts(parts, tail_of(norm, act, shape), residual)
