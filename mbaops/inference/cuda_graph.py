"""Capturing a function of one tensor as a CUDA graph, without harm to the rest of the process."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]

_STREAMS_IN_TORCHS_POOL = 32
_SHARE_OF_MEMORY = 1 / 8

# CUDA allows one capture at a time in a process.
_capturing = threading.Lock()
_stream_owners: "WeakValueDictionary[int, Recorder]" = WeakValueDictionary()
# In older versions of torch, the allocator keeps pointing at a graph whose capture was aborted.
_aborted: list["torch.cuda.CUDAGraph"] = []


class Recorder:
    """Captures graphs on a stream of its own.

    Graphs of one stream share cuBLAS's workspace, and torch frees it with the first of them.
    So once any graph of a recorder is dropped, or fails to capture, the others must be dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.budget = torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_MEMORY
        self._stream: torch.cuda.Stream | None = None

    def record(self, function: Function, example: Tensor) -> tuple[Function, int]:
        """A replay of `function` for inputs like `example`, and the bytes that it holds.

        Calls of the replay must not overlap. Raises RuntimeError if capture is not possible.
        """
        with _capturing, torch.cuda.device(self.device):
            if _aborted:
                raise RuntimeError("an earlier capture was aborted")
            stream, static_input = self._own_stream(), example.clone()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                try:
                    # The warm-up creates this thread's handles and this stream's workspaces.
                    function(static_input)
                finally:
                    stream.synchronize()
                # Cached memory cannot be released during a capture.
                torch.cuda.empty_cache()
                before = torch.cuda.memory_reserved()
                graph, static_output = _capture(function, static_input)
                size = torch.cuda.memory_reserved() - before
                stream.synchronize()

        def replay(x: Tensor) -> Tensor:
            with torch.cuda.device(x.device):
                static_input.copy_(x)
                graph.replay()
                output = static_output.clone()
                # The next caller may use another stream, or drop the graph.
                torch.cuda.current_stream().synchronize()
            return output

        return replay, size

    def _own_stream(self) -> "torch.cuda.Stream":
        # Torch deals out a few streams in turn. Other code captures on those of normal priority.
        for _ in range(_STREAMS_IN_TORCHS_POOL if self._stream is None else 0):
            stream = torch.cuda.Stream(priority=-1)
            if _stream_owners.setdefault(stream.cuda_stream, self) is self:
                self._stream = stream
                break
        if self._stream is None:
            raise RuntimeError("no CUDA stream is free")
        return self._stream


def _capture(function: Function, x: Tensor) -> tuple["torch.cuda.CUDAGraph", Tensor]:
    """`torch.cuda.graph` would stay on the capture's stream after an error."""
    graph = torch.cuda.CUDAGraph()
    # In this mode, other threads may go on using the GPU.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        return graph, function(x)
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _aborted.append(graph)
            if len(_aborted) == 1:
                # Older versions refuse to draw random numbers until a capture has ended well.
                _capture(torch.clone, x)
            raise
