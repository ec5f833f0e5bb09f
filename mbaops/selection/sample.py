"""Random arguments on which an op's candidates are checked and timed.

No call of the user's is ever repeated, so no statistics, gradients or random numbers of theirs
change.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.reference.activation import PRELU, SILU
from mbaops.reference.epilogue import Epilogue
from mbaops.selection.problem import Problem


class Draw:
    """Makes the tensors of a problem. Each `Draw` of one problem makes the same values.

    With ``upcast`` it rounds them to the problem's dtype, and then gives them in that wider one.
    """

    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        source: torch.device,
        upcast: torch.dtype | None,
    ) -> None:
        self.problem, self.device, self.upcast = problem, device, upcast
        self.generator = torch.Generator(source).manual_seed(0)
        #: The dtype in which kernels sum, and in which parameters stay under autocast.
        self.wide = torch.promote_types(problem.dtype, torch.float32)
        #: Whether new tensors require a gradient. A sample clears it for ops without autograd.
        self.gradients = problem.training
        #: The tensors that get a gradient, and those that the op may update.
        self.leaves: list[Tensor] = []
        self.statistics: list[Tensor] = []

    def noise(
        self, shape: Sequence[int], dtype: torch.dtype, scale: float = 1, mean: float = 0
    ) -> Tensor:
        """Normally distributed values that require no gradient."""
        # Some versions of torch draw half types from too few random bits.
        values = torch.empty(shape, dtype=torch.float32, device=self.generator.device)
        values.normal_(mean, scale, generator=self.generator)
        return values.to(dtype).to(self.device, self.upcast or dtype)

    def _leaf(self, values: Tensor, nhwc: bool = False) -> Tensor:
        if nhwc and values.dim() == 4:
            values = values.contiguous(memory_format=torch.channels_last)
        if self.gradients:
            self.leaves.append(values.requires_grad_())
        return values

    def map(self, channels: int | None = None, size: Sequence[int] | None = None) -> Tensor:
        """A map like the problem's first input, or with other channels or another size."""
        p = self.problem
        shape = p.batch, p.channels if channels is None else channels, *(size or p.size)
        return self._leaf(self.noise(shape, p.dtype), p.nhwc)

    def weight(self, *shape: int, wide: bool = False) -> Tensor:
        """A layer's weight, which keeps the scale of the layer's input."""
        dtype, scale = self.wide if wide else self.problem.dtype, math.prod(shape[1:]) ** -0.5
        return self._leaf(self.noise(shape, dtype, scale), self.problem.weight_nhwc)

    def vector(self, size: int, mean: float = 0, wide: bool = True, scale: float = 0.2) -> Tensor:
        """A bias, or with a mean of 1 the weight of a norm."""
        dtype = self.wide if wide else self.problem.dtype
        return self._leaf(self.noise((size,), dtype, scale, mean))

    def labels(self, classes: int, size: Sequence[int]) -> Tensor:
        """A class for each pixel of each image."""
        shape, source = (self.problem.batch, *size), self.generator
        return torch.randint(classes, shape, generator=source, device=source.device).to(self.device)

    def epilogue(
        self, channels: int, activation: int = SILU, batch_statistics: bool = False
    ) -> Epilogue:
        """A BatchNorm and an activation.

        Prefer SiLU and PReLU, whose slope is near 1 here. At a sharp kink, a value that rounding
        moves across it changes a gradient more than a fault might.
        """
        mean = self.noise((channels,), self.wide, 0.2)
        variance = self.noise((channels,), self.wide, 0.2).exp()
        self.statistics += [mean, variance]
        weight, bias = self.vector(channels, 1), self.vector(channels)
        slope = self.vector(channels, 0.9, scale=0.02) if activation == PRELU else None
        return Epilogue(mean, variance, weight, bias, slope, 1e-5, activation, batch_statistics)


#: Gives the arguments that an op's candidates take for a problem.
Sample = Callable[[Problem, Draw], tuple[Any, ...]]
