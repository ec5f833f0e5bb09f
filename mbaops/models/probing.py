"""Finds out what a module without a config takes and returns, by running it on small inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain

import torch
from torch import nn

from mbaops.errors import InputError, is_out_of_memory
from mbaops.models.config import CUSTOM, ModelConfig, Preprocessing, Task, default_ignore_index
from mbaops.models.network import logits_in

# The later sides are for networks that are deep, or that take one size only.
_SIDES = (64, 128, 224, 256, 32, 384, 512)
_BATCH = 2


def probe(module: nn.Module, name: str, in_channels: int | None) -> ModelConfig:
    """The config of `module`. Without `in_channels`, its first convolution tells them."""
    declared = _first_width(module)
    guesses = [in_channels] if in_channels else [*dict.fromkeys([declared or 3, 3])]
    with _undisturbed(module):
        failures = []
        for channels, side in ((channels, side) for channels in guesses for side in _SIDES):
            shape = _output_shape(module, (_BATCH, channels, side, side))
            if not isinstance(shape, Exception):
                break
            failures.append(shape)
        else:
            hint = f" Its first convolution takes {declared}. Change that, or set --in-channels."
            hint *= declared not in (None, *guesses)
            raise InputError(
                f"{name} fails on images of {guesses[0]} channels.{hint} "
                f"At {_SIDES[0]}x{_SIDES[0]} pixels it raised {_summary(failures[0])}"
            ) from failures[0]
        if len(shape) not in (2, 4) or shape[0] != _BATCH or max(shape[2:], default=1) > side:
            raise _wrong_shape(name, (_BATCH, channels, side, side), shape)
        _require_logits(module, name, (1, channels, side, side))
        multiple = _size_multiple(module, name, channels, side, shape)

    task: Task = "multilabel" if shape[1] == 1 else "segmentation"
    task = "classification" if len(shape) == 2 else task
    fixed_size = None if multiple else (side, side)
    return ModelConfig(
        CUSTOM + name,
        shape[1],
        task=task,
        preprocessing=Preprocessing(size=fixed_size).with_channels(channels),
        ignore_index=default_ignore_index(task, shape[1]),
        size_multiple=multiple or 1,
        fixed_size=fixed_size,
    )


def _size_multiple(
    module: nn.Module, name: str, channels: int, side: int, shape: torch.Size
) -> int | None:
    """The smallest step from `side` at which logits still cover their image; None if none does."""
    stride = side // shape[2] if len(shape) == 4 and side % shape[2] == 0 else None

    @cache
    def takes(step: int) -> bool:
        given = (1, channels, side + step, 2 * side - step)
        found = _output_shape(module, given)
        if isinstance(found, Exception):
            return False
        if len(found) != len(shape) or found[1] != shape[1]:
            raise _wrong_shape(name, given, found)
        return stride is None or found[2:] == tuple(-(-length // stride) for length in given[2:])

    steps = [step for step in range(side, 0, -1) if side % step == 0]
    fitting = [step for step in steps if all(takes(other) for other in steps if other % step == 0)]
    return min(fitting, default=None)


def _require_logits(module: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    """Probabilities would pass through a second sigmoid or softmax. Autograd names the last op."""
    try:
        with torch.enable_grad():
            last = logits_in(module(_zeros(module, shape).requires_grad_().clone())).grad_fn
    except Exception:  # Not every module can record gradients.
        return
    if (name_of_last := type(last).__name__).startswith(("Sigmoid", "Softmax")):
        activation = name_of_last.partition("Backward")[0].lower()
        raise InputError(
            f"{name} ends in a {activation}; leave that out, so that it returns logits"
        )


def _zeros(module: nn.Module, shape: tuple[int, ...]) -> torch.Tensor:
    tensors = chain(module.parameters(), module.buffers())
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    return torch.zeros(shape, dtype=like.dtype, device=like.device)


def _output_shape(module: nn.Module, shape: tuple[int, ...]) -> torch.Size | Exception:
    try:
        output = module(_zeros(module, shape))
    except Exception as error:  # The module is anybody's, and so are its errors.
        if is_out_of_memory(error):
            raise
        return error
    return logits_in(output).shape


def _first_width(module: nn.Module) -> int | None:
    widths = (layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d))
    return next(widths, None) or None  # A lazy layer has none yet.


def _wrong_shape(name: str, given: tuple[int, ...], found: torch.Size) -> InputError:
    return InputError(
        f"{name} returned shape {tuple(found)} for images of shape {given}. Logits must be "
        "(N, classes, H, W), at the images' size or smaller, or a classifier's (N, classes)"
    )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@contextmanager
def _undisturbed(module: nn.Module) -> Iterator[None]:
    """Neither the module's running statistics nor the random numbers move meanwhile."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
