"""How a layer is patched: its class becomes a generated subclass, and nothing else changes.

The object stays the same, so its parameters, attributes, hooks and every reference to it do too.
"""

import functools
from typing import Any, ClassVar

from torch import nn
from torch.nn.utils import parametrize

from mbaops.fusion.eligibility import computes_as, is_map
from mbaops.selection.backend import backend_of


class Unsuitable(Exception):
    """A layer is of a kind that can be patched, but this one cannot; the message says why."""


class Patch(nn.Module):
    """A mixin that is put in front of a layer's own class, `unpatched_class`.

    A patch reads the layer's attributes at every call, so later edits to the model take effect.
    """

    unpatched_class: ClassVar[type[nn.Module]]
    #: The class that the matcher takes a patched layer for, if not its own.
    stock_class: ClassVar[type | None] = None

    @classmethod
    def match(cls, module: nn.Module) -> str | None:
        """What the report calls `module`; None if it is of another kind. May raise Unsuitable."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot find a generated class by name, so it is told how to generate it again.
        return _new_patched, type(self).__bases__, self.__getstate__()

    def __repr__(self) -> str:
        return f"Patched{super().__repr__()}"


class _EqualToOriginal(type):
    """Makes a generated class equal to the original, for tools that look layers up by class."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("unpatched_class", cls)

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("unpatched_class", cls))


@functools.cache
def patched_class(patch: Any, original: Any) -> type[nn.Module]:
    # Initialisers, sharding policies and torch.fx recognise layers by these two names.
    members = {"__module__": original.__module__, "__qualname__": f"Patched{original.__name__}"}
    metaclass: Any = _EqualToOriginal if type(original) is type else type(original)
    cls = metaclass(original.__name__, (patch, original), {**members, "unpatched_class": original})
    return computes_as(patch.stock_class or original)(cls)


def _new_patched(patch: type, original: type) -> nn.Module:
    return object.__new__(patched_class(patch, original))


def runs_on_kernels(x: Any) -> bool:
    """Whether `x` is a map for the kernels. Anything else goes through the layer's own code."""
    return is_map(x) and backend_of(x) is not None


def library_base(module: nn.Module, package: str, *names: str) -> type | None:
    """The class of `module`, or its ancestor, that `package` defines under one of `names`."""
    for cls in type(module).__mro__:
        if cls.__name__ in names and cls.__module__.partition(".")[0] == package:
            return cls
    return None


def require_methods_of(base: type, module: nn.Module, *methods: str) -> None:
    """Raises Unsuitable if a subclass or the instance has replaced one of `base`'s methods."""
    for method in methods:
        if method in vars(module):
            raise Unsuitable(f"its {method} was replaced")
        if getattr(type(module), method, None) is not getattr(base, method, None):
            raise Unsuitable(f"{type(module).__name__} has its own {method}")


def require_plain_weight(module: nn.Module) -> None:
    """Raises Unsuitable unless `module.weight` is an ordinary floating-point parameter."""
    # A parametrised weight is not read: that could step spectral normalisation's iteration.
    if parametrize.is_parametrized(module):
        raise Unsuitable("parametrised weight")
    weight = module.weight
    if isinstance(weight, nn.UninitializedParameter):
        raise Unsuitable("lazy; patch after the first forward pass")
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        raise Unsuitable("quantised, complex or otherwise wrapped weight")
