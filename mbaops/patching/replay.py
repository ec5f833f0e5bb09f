"""A frozen network on the CPU records its second call of a shape, and replays that from then on.

On a small image, choosing and fusing the layers takes as long as computing them. Each replay first
checks that nothing in the network has changed, so hooks and edits still take effect.
"""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mbaops import _compat
from mbaops.fusion.eligibility import is_strided, stock_type
from mbaops.ops.dispatch import autocast_is_on, needs_grad
from mbaops.patching.base import Patch, patched_class
from mbaops.patching.containers import PatchedSequential, PatchedTimmBlock
from mbaops.patching.swap import is_ours
from mbaops.patching.tape import Tape, record
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import call_key, remembered_calls

#: In evaluation, the modules of these packages do nothing but compute their result.
_PURE = ("torch.nn.modules.", "torchvision.", "timm.", "segmentation_models_pytorch.")
_MOST_TAPES, _MOST_COUNTED = 16, 256


def _is_pure(module: nn.Module) -> bool:
    return all(is_ours(p) or stock_type(p).__module__.startswith(_PURE) for p in module.modules())


class _Recordings:
    """A network's tapes by `call_key`, and the state of the network for which they hold."""

    def __init__(self, network: nn.Module) -> None:
        parts = list(network.modules())
        self.tapes: dict[Any, Tape | None] = {}
        self.calls: Counter[Any] = Counter()
        is_plain = not any(part.training or _compat.is_hooked(part) for part in parts)
        self.usable = is_plain and _is_pure(network)
        self.tensors = [*network.parameters(), *network.buffers()]
        self._parts = parts[1:]  # holding the network itself would keep it alive
        tables = [table for part in parts for table in _compat.state_tables(part)]
        self._empty, self._filled = [t for t in tables if not t], [t for t in tables if t]
        self._copies, self._stamp = [table.copy() for table in self._filled], self._current_stamp()

    def _current_stamp(self) -> Any:
        # Forcing or tuning a candidate empties `remembered_calls`.
        decisions = remembered_calls.setdefault(_Recordings, object())
        return decisions, list(map(type, self._parts)), _compat.stamps_of(self.tensors)

    def are_current(self) -> bool:
        try:
            same = self._filled == self._copies and not any(self._empty)
            return same and self._stamp == self._current_stamp()
        except (RuntimeError, ValueError):  # a tensor was compared with one that replaces it
            return False


_recordings: WeakKeyDictionary[nn.Module, _Recordings] = WeakKeyDictionary()


class Replayed(Patch):
    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != 1 or options:
            return super().__call__(*inputs, **options)
        return self._replay("__call__", super().__call__, inputs[0])

    def _replay(self, method: str, call: Any, x: Any) -> Any:
        facts = call_key(x) if is_strided(x) else None
        if facts is None or not on_cpu(x) or autocast_is_on(x) or _compat.is_hooked(self):
            return call(x)
        key = method, facts
        known = _recordings.get(self)
        if known is None or not known.are_current():
            known = _recordings[self] = _Recordings(self)
        if not known.usable or (torch.is_grad_enabled() and needs_grad(x, *known.tensors)):
            return call(x)
        if tape := known.tapes.get(key):
            return tape(x)
        if len(known.calls) > _MOST_COUNTED:
            known.calls.clear()
        known.calls[key] += 1
        # The first call prepares weights, which a tape should only read.
        if known.calls[key] != 2 or len(known.tapes) >= _MOST_TAPES:
            return call(x)
        out, known.tapes[key] = record(call, x)
        return out


class _ReplayedNetwork(Replayed):
    def logits(self, x: Tensor) -> Tensor:
        return self._replay("logits", super().logits, x)  # type: ignore[misc]


class _ReplayedSequential(Replayed, PatchedSequential):
    pass


class _ReplayedBlock(Replayed, PatchedTimmBlock):
    pass


#: By a module's present patch, the one that also replays.
_WITH_REPLAY = {
    None: Replayed,
    PatchedSequential: _ReplayedSequential,
    PatchedTimmBlock: _ReplayedBlock,
}


def replay_calls(module: nn.Module) -> None:
    """Makes the largest parts of `module` that hold only libraries' layers replay their calls."""
    cls: Any = type(module)
    patch, original = cls.__bases__ if "unpatched_class" in vars(cls) else (None, cls)
    children = list(module.children())
    if not _is_pure(module) or cls.forward is nn.Module.forward:
        for child in children:
            replay_calls(child)
    elif children and (replayed := _WITH_REPLAY.get(patch)):
        replayed = _ReplayedNetwork if is_ours(module) and hasattr(cls, "logits") else replayed
        module.__class__ = patched_class(replayed, original)
