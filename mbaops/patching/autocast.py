"""The layers of a frozen module that stock runs, but whose weights autocast need cast only once."""

from typing import Any

from torch import Tensor, nn

from mbaops._compat import is_hooked, parameters_of
from mbaops.fusion.eligibility import is_strided, prepared_of
from mbaops.ops.dispatch import autocast_is_on
from mbaops.ops.prepared import autocast_weight
from mbaops.patching.base import Patch
from mbaops.selection.backend import backend_of

CAST_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


class KeepsCastWeight(Patch):
    """Autocast's own cache passes over weights that need no gradient."""

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        is_stock = any(type(module) is layer for layer in CAST_LAYERS) and not is_hooked(module)
        return "keeps its cast weight" if is_stock and type(module.weight) is nn.Parameter else None

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, prepared = self, prepared_of(self)
        if prepared and is_strided(input) and autocast_is_on(input) and backend_of(input):
            weight, bias = (autocast_weight(prepared, tensor) for tensor in parameters_of(self))
            layer = object.__new__(type(self))
            vars(layer).update(vars(self), weight=weight, bias=bias)
        return self.unpatched_class.forward(layer, input, *args, **kwargs)
