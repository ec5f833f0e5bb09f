"""When a model's calls are replayed from CUDA graphs, which spares the host every launch."""

import threading
import warnings
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import _compat
from mbaops.inference.cuda_graph import Function, Recorder
from mbaops.patching.snapshot import Snapshot, runs_only
from mbaops.selection.backend import backend_of

MOST_GRAPHS = 4
# A size is captured when it has come three times in eight calls, counting those not replayed.
_REPEATS, _REMEMBERED = 3, 8
# Larger inputs keep the GPU busier than the host, so a graph would only take memory.
_MOST_ELEMENTS = 3 * 2048 * 1024
# Other code might wait for the GPU or keep state in Python, and a graph repeats neither.
_KNOWN_CODE = ("mbaops.", "timm.", "torch.nn.")


class Replays:
    """Calls functions of a model, from graphs where that is safe. Threads may share one."""

    def __init__(self, device: torch.device) -> None:
        self._recorder = Recorder(device)
        self._lock = threading.Lock()
        self._graphs: dict[Hashable, Function] = {}
        self._bytes = 0
        self._recent: deque[Hashable] = deque(maxlen=_REMEMBERED)
        self._seen: tuple[nn.Module, Snapshot] | None = None
        self._calls_since_replay = 0
        self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, (self._recorder.device,)

    def call(self, function: Function, x: Tensor, model: nn.Module) -> Tensor:
        """`function(x)`, for a function that its name identifies and that reads only `model`."""
        try:
            return self._call(function, x, model)
        except torch.OutOfMemoryError:
            with self._lock:
                if not self._graphs:
                    raise
                self._drop_graphs()
        return function(x)

    def _call(self, function: Function, x: Tensor, model: nn.Module) -> Tensor:
        # The caller's autocast may keep weights that it has cast, and free them later.
        is_autocast = torch.is_autocast_enabled(x.device.type)
        if x.numel() <= _MOST_ELEMENTS and not (
            self._has_failed or is_autocast or _compat.is_hooked(model)
        ):
            with self._lock:
                if (result := self._replay(function, x, model)) is not None:
                    return result
        return function(x)

    def _replay(self, function: Function, x: Tensor, model: nn.Module) -> Tensor | None:
        if self._seen is None or self._seen[0] is not model or not self._seen[1].is_current():
            self._drop_graphs()
            self._recent.clear()
            self._seen = model, Snapshot(model, [*model.parameters(), *model.buffers()])
        key = function.__name__, x.shape, x.dtype, backend_of(x) is None
        if key in self._graphs:
            self._calls_since_replay = 0
            return self._graphs[key](x)
        self._calls_since_replay += 1
        self._recent.append(key)
        if self._has_failed or self._recent.count(key) < _REPEATS:
            return None
        if len(self._graphs) == MOST_GRAPHS or self._bytes > self._recorder.budget:
            # Graphs that are in use keep their place, or sizes would evict each other forever.
            if self._calls_since_replay <= _REMEMBERED:
                return None
            self._drop_graphs()
        if any(map(_compat.is_hooked, model.modules())) or not runs_only(model, _KNOWN_CODE):
            self._recent.clear()  # which makes this walk through the model rarer
            return None
        return self._capture(key, function, x)

    def _capture(self, key: Hashable, function: Function, x: Tensor) -> Tensor:
        self._calls_since_replay = 0
        expected = function(x)
        try:
            self._graphs[key], size = self._recorder.record(function, x)
            self._bytes += size
            if not _agree(self._graphs[key](x), expected):
                raise RuntimeError("its results differ")
            if size > self._recorder.budget:
                raise RuntimeError("it takes too much memory")
        except BaseException as error:
            self._drop_graphs()
            if not isinstance(error, RuntimeError):
                raise
            self._has_failed = True
            reason = str(error).partition("\n")[0]
            warnings.warn(f"predicting without a CUDA graph: {reason}", stacklevel=1)
        return expected

    def _drop_graphs(self) -> None:
        """All of them at once, as `Recorder` demands."""
        self._graphs.clear()
        self._bytes = 0


def _agree(replayed: Tensor, expected: Tensor) -> bool:
    """Nearly everywhere, since some of cuDNN's kernels round differently from run to run."""
    close = torch.isclose(replayed.float(), expected.float(), 0.01, 0.01, equal_nan=True)
    return bool(close.float().mean() > 0.99)
