"""Muon (Jordan et al., 2024) for convolutions, with AdamW for every other parameter.

`torch.optim.Muon` takes only matrices, and takes them one at a time, which costs a small network
more than its backward pass. Here many weights are orthogonalised in one batch. Padding a matrix
with zeros does not change its result, so small weights of different shapes can share a batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations, groupby
from typing import Any

import torch
from torch import Tensor

from mbaops._compat import for_each
from mbaops.selection.backend import backend_of, on_cpu
from mbaops.selection.defaults.espnet import MUON_PADDING

_MOMENTUM = 0.9
# A quintic that takes singular values in (0, 1] close to 1 in five steps.
_QUINTIC, _STEPS = (3.4445, -4.7750, 2.0315), 5
# The root mean square of a typical AdamW update, so that both parts share one learning rate.
_UPDATE_SIZE = 0.2
# The entries of the largest matrix that is padded. Padding keeps an index for each entry.
_LARGEST_PADDED = 1 << 17

Shapes = tuple[tuple[int, int], ...]


def orthogonalize(matrices: Tensor) -> Tensor:
    """About `U @ V.T` for each `U @ S @ V.T` of a batch."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    a, b, c = _QUINTIC
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _outline(shapes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The smallest matrix that holds each of these, with its longer side along the rows."""
    return max(map(min, shapes)), max(map(max, shapes))


def _multiply_adds(shapes: Sequence[tuple[int, int]]) -> int:
    rows, columns = _outline(shapes)
    return len(shapes) * _STEPS * rows * rows * (2 * columns + rows)


@lru_cache(16)
def _batches(shapes: Shapes, spare: int) -> list[list[int]]:
    """The matrices' numbers in batches. Two join if that adds fewer multiply-adds than `spare`."""
    by_shape = defaultdict(list)
    for i, shape in enumerate(shapes):
        by_shape[shape].append(i)
    small = [batch for shape, batch in by_shape.items() if math.prod(shape) <= _LARGEST_PADDED]
    large = [batch for batch in by_shape.values() if batch not in small]

    def added(first: list[int], second: list[int]) -> int:
        work = [_multiply_adds([shapes[i] for i in b]) for b in (first, second, first + second)]
        return work[2] - work[0] - work[1]

    while len(small) > 1:
        cost, first, second = min((added(*pair), *pair) for pair in combinations(small, 2))
        if cost >= spare:
            break
        small.remove(second)
        first += second
    return small + large


@lru_cache(64)
def _padding(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each entry of the matrices lies in their padded batch, and each one's update size."""
    rows, columns = _outline(shapes)
    batch = torch.arange(len(shapes) * rows * columns, device="cpu").view(-1, rows, columns)
    places = [
        (matrix.T if height > width else matrix)[:height, :width].flatten()
        for matrix, (height, width) in zip(batch, shapes, strict=True)
    ]
    sizes = torch.tensor([_update_size(shape) for shape in shapes], dtype=dtype, device=device)
    return torch.cat(places).to(device), sizes.view(-1, 1, 1)


def _update_size(shape: tuple[int, int]) -> float:
    return _UPDATE_SIZE * max(shape) ** 0.5


def _updates(entries: Tensor, shapes: Shapes) -> Tensor:
    """Orthogonalises and scales the matrices whose entries follow each other in a vector."""
    if len(set(shapes)) == 1:
        return orthogonalize(entries.view(-1, *shapes[0])).mul_(_update_size(shapes[0])).flatten()
    places, sizes = _padding(shapes, entries.dtype, entries.device)
    batch = entries.new_zeros(len(shapes), *_outline(shapes))
    batch.view(-1).scatter_(0, places, entries)
    return orthogonalize(batch).mul_(sizes).view(-1).gather(0, places)


def _shaped_like(weights: list[Tensor], entries: Tensor) -> list[Tensor]:
    """Views of a vector's entries. Those of adjacent weights of one shape are made in one call."""
    runs = [(len(list(run)), *shape) for shape, run in groupby(weight.shape for weight in weights)]
    pieces = entries.split([math.prod(run) for run in runs])
    return [
        view for piece, run in zip(pieces, runs, strict=True) for view in piece.view(run).unbind()
    ]


class Muon(torch.optim.AdamW):
    """Moves each weight that mixes channels by its orthogonalised Nesterov momentum."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._step_supports_amp_scaling = False  # a gradient scaler must unscale for us

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_kind = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and weight.dim() > 1 and min(weight.shape[:2]) > 1:
                    by_kind[weight.dtype, weight.device].append(weight)
            for weights in by_kind.values():
                self._move(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _move(self, weights: list[Any], lr: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                # AdamW expects a step in every state that it loads.
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        grads = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        for_each("lerp_", momenta, grads, 1 - _MOMENTUM)
        for_each("lerp_", grads, momenta, _MOMENTUM)  # in place, since they are dropped below
        for_each("mul_", weights, 1 - lr * decay)
        shapes = tuple([(shape[0], shape[1:].numel()) for shape in (w.shape for w in weights)])
        first = weights[0]
        cpu = on_cpu(first) if backend_of(first) else first.is_cpu
        for batch in _batches(shapes, MUON_PADDING["cpu" if cpu else "gpu"]):
            members = [weights[i] for i in batch]
            ahead = torch.cat([grads[i].flatten() for i in batch])
            updates = _updates(ahead, tuple([shapes[i] for i in batch]))
            for_each("add_", members, _shaped_like(members, updates), alpha=-lr)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it
