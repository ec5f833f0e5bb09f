"""Muon (Jordan et al., 2024) for convolutions, with AdamW for every other parameter.

`torch.optim.Muon` takes only matrices, and takes them one at a time, which costs a small network
more than its backward pass. Here weights of one shape are orthogonalised together.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mbaops._compat import for_each

_MOMENTUM = 0.9
# A quintic that takes singular values in (0, 1] close to 1 in five steps.
_QUINTIC, _STEPS = (3.4445, -4.7750, 2.0315), 5
# The root mean square of a typical AdamW update, so that both parts share one learning rate.
_UPDATE_SIZE = 0.2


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
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and weight.dim() > 1 and min(weight.shape[:2]) > 1:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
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
        ahead = torch.stack(grads).lerp_(torch.stack(momenta), _MOMENTUM)
        updates = orthogonalize(ahead.flatten(2))
        size = _UPDATE_SIZE * max(updates.shape[1:]) ** 0.5
        for_each("mul_", weights, 1 - lr * decay)
        for_each("add_", weights, list(updates.reshape(ahead.shape)), alpha=-lr * size)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it
