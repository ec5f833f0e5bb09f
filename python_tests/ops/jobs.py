"""Records how the CPU kernels share their work among threads (see csrc/cpu/common/parallel.cpp)."""

import ctypes
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mbaops import native

#: kWorkPerThread of csrc/cpu/common/parallel.h: no thread is woken for less.
LEAST_WORK = 1 << 16
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)


class KernelCall(NamedTuple):
    """One call of a raw op. Each of its jobs lists the work of the threads that took part."""

    name: str
    shapes: str
    jobs: list[list[int]]

    @property
    def work(self) -> int:
        return sum(map(sum, self.jobs))

    def imbalance(self, threads: int) -> float:
        """The work of each job's busiest thread, over what even shares would give it."""
        even = sum(max(sum(job) / threads, min(sum(job), 2 * LEAST_WORK)) for job in self.jobs)
        return sum(map(max, self.jobs)) / even if even else 1


class RecordJobs(TorchDispatchMode):
    """Collects the calls of our kernels in ``calls``."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[KernelCall] = []
        #: The workspaces that threads keep between jobs, which torch's allocator does not see.
        self.kept_bytes = 0
        self._observe = ctypes.CDLL(native.backends["cpu"].path).mbaops_observe_jobs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "mbaops":
            return op(*args, **(kwargs or {}))
        # Lists of integers hold settings, such as a convolution's geometry.
        sizes = [list(arg.shape) for arg in args if isinstance(arg, Tensor)][:2]
        sizes += [arg for arg in args if isinstance(arg, list) and all(type(v) is int for v in arg)]
        call = KernelCall(op.name().removeprefix("mbaops::"), str(sizes), [])
        self.calls.append(call)

        @_Observer
        def observer(threads: int, work: Any, kept_bytes: int) -> None:
            call.jobs.append(work[:threads])
            self.kept_bytes = max(self.kept_bytes, kept_bytes)

        self._observe(observer)
        try:
            return op(*args, **(kwargs or {}))
        finally:
            self._observe(None)
