"""Tells whether a frozen network has been edited, in a small part of the time that it takes to run.

Reading a network's objects misses the cache at almost every step, so this reads few of them, and
loops only inside built-in functions.
"""

import copy
from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mbaops import _compat
from mbaops.fusion.eligibility import prepared_of

_INHERITED = set(vars(nn.Module())) - {"training"}


def prepared_from(network: nn.Module) -> list[tuple[int, Any]]:
    """The address and version of each tensor that the network's prepared weights came from."""
    stores = filter(None, map(prepared_of, network.modules()))
    return [stamp for prepared in stores for stamp in prepared.stamps()]


class Snapshot:
    """The attributes, children, tensors and prepared weights of a network that has no hooks.

    It does not hold the network itself, and so does not keep it alive.
    """

    def __init__(self, network: nn.Module) -> None:
        parts = list(network.modules())
        self._parts, self._hook_count = parts[1:], RemovableHandle.next_id
        self._tables = [table for part in parts for table in _compat.tables_of(part)]
        entries = [(table, key) for table in self._tables for key in table if key not in _INHERITED]
        self._owners, self._keys = zip(*entries, strict=True)
        self.parameters = list(network.parameters())
        # Writing to any other tensor leaves nothing stale. A source may be a view into a tensor.
        addresses = sorted(address for address, _ in prepared_from(network))
        self._sources = [
            tensor
            for tensor in (*self.parameters, *network.buffers())
            if type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout == torch.strided
            and bisect_left(addresses, start := tensor.data_ptr())
            < bisect_left(addresses, start + tensor.nbytes)
        ]
        values, *others = self._state()
        self._expected = (
            [copy.copy(v) if isinstance(v, (list, dict)) else v for v in values],
            *others,
        )

    def _state(self) -> tuple[Any, ...]:
        return (
            list(map(dict.get, self._owners, self._keys)),
            list(map(len, self._tables)),
            list(map(type, self._parts)),
            _compat.stamps_of(self._sources),
        )

    def is_current(self) -> bool:
        """The caller has to look for hooks on the network itself."""
        if (count := RemovableHandle.next_id) != self._hook_count:
            if any(map(_compat.is_hooked, self._parts)):
                return False
            self._hook_count = count
        try:
            return self._state() == self._expected
        except (RuntimeError, ValueError):  # a tensor was compared with the one that it replaces
            return False
