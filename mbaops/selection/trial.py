"""Runs a candidate on random arguments, and compares its results with those of stock PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw, Sample

CPU = torch.device("cpu")
# Several times the worst rounding, which in float32 is that of TF32. A fault is far larger.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}

Results = dict[str, Tensor]


class WrongResultError(Exception):
    """A candidate's result differs from stock PyTorch's by more than rounding explains."""


class Trial:
    """One set of arguments for a problem, on which any candidate of its op can run.

    The values are drawn on ``source``, so trials on two devices agree if they share that one.
    """

    def __init__(
        self,
        sample: Sample,
        problem: Problem,
        device: torch.device,
        source: torch.device,
        upcast: torch.dtype | None = None,
    ) -> None:
        self.draw = Draw(problem, device, source, upcast)
        with torch.no_grad():
            self.arguments = sample(problem, self.draw)
        self.upstream: list[Tensor] = []

    def run(self, candidate: Callable[..., Any]) -> Results:
        """The outputs, the updated statistics and in training the gradients, by name."""
        draw, outputs = self.draw, list[Any]()
        with torch.set_grad_enabled(bool(draw.leaves)):
            torch.fx.node.map_aggregate(candidate(*self.arguments), outputs.append)
        results = {f"output {i}": out for i, out in enumerate(outputs)}
        results |= {f"statistic {i}": tensor for i, tensor in enumerate(draw.statistics)}
        if roots := [out for out in outputs if isinstance(out, Tensor) and out.requires_grad]:
            if not self.upstream:
                noise = [draw.noise(out.shape, draw.problem.dtype) for out in roots]
                self.upstream = list(map(Tensor.copy_, map(torch.empty_like, roots), noise))
            grads = torch.autograd.grad(roots, draw.leaves, self.upstream, materialize_grads=True)
            results |= {f"gradient {i}": grad for i, grad in enumerate(grads)}
        # A kernel gives an empty tensor for a result that nobody asked for.
        return {k: t.detach() for k, t in results.items() if isinstance(t, Tensor) and t.numel()}


def compare(
    actual: Results, expected: Results, dtype: torch.dtype, stock: Results | None = None
) -> None:
    """Raises `WrongResultError` unless the results agree.

    Given ``stock``, its results in ``dtype``, a candidate may also be twice as far off as those.
    """
    for name, wanted in expected.items():
        if name not in actual and name != "output 0" and name.startswith("output"):
            continue
        if name not in actual or actual[name].shape != wanted.shape:
            raise WrongResultError(f"its {name} is missing or has the wrong shape")
        distance = partial(_error, expected=wanted, is_gradient=name.startswith("gradient"))
        error, limit = distance(actual[name].to(wanted.device)), _TOLERANCE[dtype]
        if not error <= (max(limit, 2 * distance(stock[name])) if stock else limit):
            raise WrongResultError(f"its {name} is off by {error:.2g}")


def _error(actual: Tensor, expected: Tensor, is_gradient: bool) -> float:
    if not expected.is_floating_point():
        return float((actual != expected).float().mean())
    # The largest difference shows even one wrong value. Gradients jump at an activation's kinks,
    # so for them the norm counts.
    order, wide = 2 if is_gradient else torch.inf, torch.promote_types(expected.dtype, torch.float)
    difference = torch.linalg.vector_norm(actual - expected, order, dtype=wide)
    return float(difference / torch.linalg.vector_norm(expected, order, dtype=wide).clamp_min(1e-3))
