"""Whether a recording of a network may stand for it: its code is known, and it has not been edited.

The check for edits precedes every replay. Reading a network's objects misses the cache at almost
every step, so it reads few of them, and loops only inside built-in functions.
"""

import copy
from bisect import bisect_left
from functools import partial
from inspect import isfunction, ismethod
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mbaops import _compat
from mbaops.fusion.eligibility import prepared_of, stock_type

_INHERITED = set(vars(nn.Module())) - {"training"}


def runs_only(network: nn.Module, packages: tuple[str, ...]) -> bool:
    """Whether all the network's modules, and the functions that they hold, are these packages'."""
    held = []
    for part in network.modules():
        if not stock_type(part).__module__.startswith(packages):
            return False
        held += [value for name, value in vars(part).items() if name not in _INHERITED]
    for value in list(held):
        if isinstance(value, (list, tuple, dict)):
            held += value.values() if isinstance(value, dict) else value
    return all(_is_from(packages, value) for value in filter(callable, held))


def _is_from(packages: tuple[str, ...], function: Any) -> bool:
    if isinstance(function, partial):
        parts = function.func, *function.args, *function.keywords.values()
        return all(_is_from(packages, part) for part in filter(callable, parts))
    if isinstance(function, nn.Module) or ismethod(function):
        return False  # its object has a state that no snapshot holds
    if isfunction(function):  # a wrapper, such as torch.compile's, copies `__module__`
        return function.__globals__.get("__name__", "").startswith(packages)
    # Libraries keep the classes from which they have built their layers.
    home = getattr(function, "__module__", None) or ""
    return isinstance(function, type) or home in ("torch", "torch._C._nn")


def prepared_from(network: nn.Module) -> list[tuple[int, Any]]:
    """The address and version of each tensor that the network's prepared weights came from."""
    stores = filter(None, map(prepared_of, network.modules()))
    return [stamp for prepared in stores for stamp in prepared.stamps()]


def sources_of_prepared(network: nn.Module) -> list[Tensor]:
    """The parameters and buffers from which, or from a view of which, weights were prepared."""
    addresses = sorted(address for address, _ in prepared_from(network))
    return [
        tensor
        for tensor in (*network.parameters(), *network.buffers())
        if type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and bisect_left(addresses, start := tensor.data_ptr())
        < bisect_left(addresses, start + tensor.nbytes)
    ]


class Snapshot:
    """A network's attributes, children, parameters and buffers, and the values in `constants`.

    It does not hold the network itself, and so does not keep it alive.
    """

    def __init__(self, network: nn.Module, constants: list[Tensor]) -> None:
        parts = list(network.modules())
        self.parameters, self._constants = list(network.parameters()), constants
        self._parts, self._hook_count = parts[1:], RemovableHandle.next_id
        self._tables = [table for part in parts for table in _compat.tables_of(part)]
        entries = [(table, key) for table in self._tables for key in table if key not in _INHERITED]
        self._owners, self._keys = zip(*entries, strict=True)
        self._values = [table[key] for table, key in entries]
        self._containers = [v for v in self._values if isinstance(v, (list, dict, set))]
        self._expected = list(map(copy.copy, self._containers)), *self._state()

    def _state(self) -> tuple[Any, ...]:
        sizes, types = list(map(len, self._tables)), list(map(type, self._parts))
        return sizes, types, _compat.stamps_of(self._constants)

    def is_current(self) -> bool:
        """False also once a part has gained a hook. The caller looks at the network's own hooks."""
        if (count := RemovableHandle.next_id) != self._hook_count:
            if any(map(_compat.is_hooked, self._parts)):
                return False
            self._hook_count = count
        if not all(map(is_, map(dict.get, self._owners, self._keys), self._values)):
            return False
        try:
            return (self._containers, *self._state()) == self._expected
        except (RuntimeError, ValueError):  # a tensor was compared with the one that it replaces
            return False
