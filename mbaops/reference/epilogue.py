"""The epilogue: what a kernel does to each value before it writes it."""

from typing import Any, NamedTuple

from torch import Tensor

from mbaops.reference.activation import NONE


class Epilogue(NamedTuple):
    """``activation(batch_norm(x) + residual)``, with the arguments of ``F.batch_norm``.

    A tensor that is None drops its step, so a convolution's bias is ``Epilogue(bias=bias)``. With
    ``batch_statistics``, the map's own mean and variance normalise it, and the running ones, if
    given, move toward them by ``momentum``, and ``batches`` grows by one. ``slope`` is PReLU's
    weight, one for each channel. The residual is a separate argument of each op.
    """

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    slope: Tensor | None = None
    eps: float = 1e-5
    activation: int = NONE
    batch_statistics: bool = False
    momentum: float = 0.1
    batches: Tensor | None = None

    def has_norm(self) -> bool:
        """Whether it scales the values, as opposed to only adding a bias and activating."""
        return self.batch_statistics or self.running_mean is not None or self.weight is not None

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.running_mean, self.running_var, self.weight, self.bias, self.slope

    def with_tensors(self, *tensors: Any) -> "Epilogue":
        """A copy with other ``tensors()``, or with none if none are given."""
        mean, variance, weight, bias, slope = tensors or (None,) * 5
        settings = self.eps, self.activation, self.batch_statistics, self.momentum, self.batches
        return Epilogue(mean, variance, weight, bias, slope, *settings)

    def kernel_arguments(self) -> tuple[Any, ...]:
        """The fields that raw ops take, in the order of their schemas."""
        mean, variance, weight, bias, slope, eps, activation, batch_statistics, _, _ = self
        # An unused eps is left out, since torch.compile would trace it as a variable.
        eps = eps if variance is not None or batch_statistics else 0.0
        return mean, variance, weight, bias, slope, eps, activation

    def split_bias(self) -> tuple[Tensor | None, "Epilogue"]:
        """The bias that a convolution can add itself, and the epilogue that then remains."""
        if self.bias is None or self.has_norm():
            return None, self
        return self.bias, Epilogue(slope=self.slope, activation=self.activation)


NO_EPILOGUE = Epilogue()


def with_bias(bias: Tensor | None) -> Epilogue:
    """The epilogue that only adds a convolution's bias."""
    return NO_EPILOGUE if bias is None else Epilogue(None, None, None, bias)
