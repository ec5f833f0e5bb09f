"""Weights that a frozen layer derives once from its parameters, such as packed ones."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from mbaops import _compat, native
from mbaops.ops import dispatch

_pack = dispatch.define("pack_weight(Tensor filter) -> Tensor", lambda weight: weight.new_empty(0))


class Prepared:
    """A frozen layer's derived weights. Each is made on first use, and again if its sources change.

    Copies and pickles start empty, since a packed weight suits only one instruction set.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, Any, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, ()

    def stamps(self) -> list[tuple[int, Any]]:
        """The address and version that each source had when something was last made from it."""
        return [stamp for stamps, *_ in list(self._entries.values()) for stamp in stamps]

    def get(self, name: Hashable, make: Callable[[], Any], sources: list[Tensor]) -> Any:
        stamp = [(tensor.data_ptr(), _compat.version_of(tensor)) for tensor in sources]
        entry = self._entries.get(name)
        if entry is None or entry[0] != stamp:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return make()  # it would hold nothing until the CUDA graph is replayed
            with torch.inference_mode(False), torch.no_grad():
                # Holding the sources' memory keeps other tensors from taking their addresses.
                entry = self._entries[name] = stamp, make(), [t.detach() for t in sources]
        return entry[1]


def _can_keep(prepared: Prepared | None, sources: list[Any]) -> bool:
    return (
        prepared is not None
        and all([type(t) in (Tensor, torch.nn.Parameter) for t in sources])
        and not dispatch.needs_grad(*sources)
    )


def derived(
    prepared: Prepared | None, name: Hashable, make: Callable[[], Any], *sources: Any
) -> Any:
    """``make()``, which depends on the tensors ``sources`` alone. A frozen layer keeps it."""
    tensors = [tensor for tensor in sources if tensor is not None]
    return (
        prepared.get(name, make, tensors) if prepared and _can_keep(prepared, tensors) else make()
    )


def autocast_weight(prepared: Prepared | None, weight: Any) -> Any:
    """A weight or a bias as autocast casts it. A frozen layer keeps the result."""
    if weight is None or (dtype := dispatch.compute_dtype(weight)) == weight.dtype:
        return weight
    if prepared is None or not _can_keep(prepared, [weight]):
        return weight.to(dtype)
    return prepared.get((dtype, weight.shape), lambda: weight.to(dtype), [weight])


def packed(prepared: Prepared | None, weight: Tensor) -> Tensor | None:
    """The weight in the order that the CPU's matrix kernels read it; None unless it is frozen."""
    if prepared is None or not _can_keep(prepared, [weight]):
        return None
    return prepared.get(
        (native.backends["cpu"].name, weight.shape),
        lambda: _pack(weight if weight.dim() == 4 else weight[:, :, None, None]),
        [weight],
    )
