"""Lets several processes share a list of jobs, and gives each the whole machine while it times."""

import fcntl
import hashlib
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The kernels that a paused process has already launched need this long to finish.
_SECONDS_TO_DRAIN = 0.01


class Turns:
    """One of the processes that name the same folder. Each must lead its own process group."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.lock = (folder / "lock").open("w")

    def __enter__(self) -> "Turns":
        with self.locked():
            (self.folder / f"{os.getpid()}.process").touch()
        return self

    def __exit__(self, *_: object) -> None:
        (self.folder / f"{os.getpid()}.process").unlink()
        self.lock.close()

    def claim(self, job: str) -> bool:
        """Whether this process is the first to ask for a job."""
        try:
            (self.folder / hashlib.sha256(job.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Pauses the other processes, and the compilers that they have started."""
        with self.locked():
            try:
                self._signal_others(signal.SIGSTOP)
                time.sleep(_SECONDS_TO_DRAIN)
                yield
            finally:
                self._signal_others(signal.SIGCONT)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No other process is within `locked` or `alone` meanwhile."""
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.lock, fcntl.LOCK_UN)

    def _signal_others(self, number: int) -> None:
        for group in {int(path.stem) for path in self.folder.glob("*.process")} - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.killpg(group, number)
