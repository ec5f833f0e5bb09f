"""A frozen network on the CPU records its second call of a shape, and replays that from then on.

On a small image, choosing and fusing the layers takes as long as computing them. Each replay first
checks that nothing in the network has changed, so hooks and edits still take effect.
"""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from mbaops import _compat
from mbaops.fusion.eligibility import is_strided
from mbaops.ops.dispatch import autocast_is_on, needs_grad
from mbaops.patching.base import Patch, patched_class
from mbaops.patching.containers import PatchedSequential, PatchedTimmBlock
from mbaops.patching.layout import gains_from_nhwc, in_nhwc
from mbaops.patching.snapshot import Snapshot, prepared_from, runs_only, sources_of_prepared
from mbaops.patching.swap import is_ours
from mbaops.patching.tape import Tape, record
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import call_key, remembered_calls

#: In evaluation, the modules of these packages do nothing but compute their result.
#: That does not hold for the libraries' image transforms, which draw numbers in Python.
_PURE = (
    *("mbaops.nn.", "mbaops.models.", "torch.nn.modules.", "torch.nn.functional"),
    *("torchvision.models.", "torchvision.ops.", "timm.models.", "timm.layers."),
    "segmentation_models_pytorch.",
)
_MOST_TAPES, _MOST_COUNTED = 16, 256


class _Recordings:
    """A network's tapes, and the state of the network and of the selection for which they hold."""

    def __init__(self) -> None:
        self.tapes: dict[Any, Tape] = {}
        self.calls: Counter[Any] = Counter()
        self.snapshot: Snapshot | None = None
        self.takes_nhwc = True
        # Forcing or tuning a candidate empties `remembered_calls`.
        self._decisions = remembered_calls.setdefault(_Recordings, object())

    def are_current(self) -> bool:
        same_decisions = remembered_calls.get(_Recordings) is self._decisions
        return same_decisions and (self.snapshot is None or self.snapshot.is_current())

    def call(self, network: nn.Module, method: Any, key: Any, x: Tensor) -> Any:
        if self.snapshot and (tape := self.tapes.get(key)):
            if not needs_grad(x, *self.snapshot.parameters):
                with suppress(RuntimeError):  # the layers turn a lack of memory into torch's error
                    return tape(x)
            return method(x)
        if len(self.calls) > _MOST_COUNTED:
            self.calls.clear()
        count = self.calls[key] = self.calls[key] + 1
        # The first call prepares weights. If the second gives no tape, later tries become rarer.
        is_due = count > 1 and count.bit_count() == 1 and len(self.tapes) < _MOST_TAPES
        transposes = self.takes_nhwc and gains_from_nhwc(network, x)
        if not ((is_due or transposes) and _is_unobserved(network, x)):
            return method(x)
        try:
            run = partial(in_nhwc, method) if transposes else method
            return self._record(network, run, key, x) if is_due else run(x)
        except RuntimeError:
            if not transposes:
                raise
        out = method(x)  # some networks take views that only NCHW allows
        self.takes_nhwc = False
        return out

    def _record(self, network: nn.Module, method: Any, key: Any, x: Tensor) -> Any:
        # The tape reads any other tensor anew, so writing to one leaves nothing stale.
        snapshot, prepared = Snapshot(network, sources_of_prepared(network)), prepared_from(network)
        out, tape = record(method, x)
        if tape and snapshot.is_current() and prepared == prepared_from(network):
            self.tapes[key], self.snapshot = tape, snapshot
        return out


def _is_unobserved(network: nn.Module, x: Tensor) -> bool:
    """Whether nothing but the result of a call is seen outside the network."""
    is_plain = not any(part.training or _compat.is_hooked(part) for part in network.modules())
    return is_plain and runs_only(network, _PURE) and not needs_grad(x, *network.parameters())


_recordings: WeakKeyDictionary[nn.Module, _Recordings] = WeakKeyDictionary()


class Replayed(Patch):
    """This overrides the call and not ``forward``, whose signature exporters read."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != 1 or options:
            return super().__call__(*inputs, **options)
        return self._replay("__call__", super().__call__, inputs[0])

    def _replay(self, method: str, call: Any, x: Any) -> Any:
        facts = call_key(x) if is_strided(x) and on_cpu(x) else None
        if facts is None or autocast_is_on(x) or _compat.is_hooked(self):
            return call(x)
        known = _recordings.get(self)
        if known is None or not known.are_current():
            known = _recordings[self] = _Recordings()
        return known.call(self, call, (method, facts), x)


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
    if not runs_only(module, _PURE) or cls.forward is nn.Module.forward:
        for child in children:
            replay_calls(child)
    elif children and (replayed := _WITH_REPLAY.get(patch)):
        replayed = _ReplayedNetwork if is_ours(module) and hasattr(cls, "logits") else replayed
        module.__class__ = patched_class(replayed, original)
