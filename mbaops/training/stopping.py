"""SIGTERM and Ctrl-C as a request to stop, which training answers where its state is whole."""

import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(SystemExit):
    """The exit after a signal, with the code that a shell expects: 130 or 143."""


class StopSignals:
    """While this is entered, a signal raises `Stopped`: at once, or on leaving if it was held.

    `received` is the first signal. It is passed on to the processes in `followers`.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.followers: list[subprocess.Popen[bytes]] = []
        self._is_held = False
        is_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in _SIGNALS if is_main_thread}
        self._previous = {n: h for n, h in handlers.items() if h not in (None, signal.SIG_IGN)}

    def __enter__(self) -> "StopSignals":
        self._install(self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.hold()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None:
            self.raise_if_received()

    def hold(self, *, block: bool = False) -> None:
        """From now on a signal is only noted.

        With `block` it does not even interrupt a system call, and new processes start with it
        blocked. It is delivered at the next call without `block`.
        """
        self._is_held = True
        self._install(self._handle)
        signal.pthread_sigmask(signal.SIG_BLOCK if block else signal.SIG_UNBLOCK, _SIGNALS)

    def release(self) -> None:
        """From now on a signal raises at once, and so does one that was held."""
        self.hold()
        self._is_held = False
        self.raise_if_received()

    def leave_to_system(self) -> None:
        """Until the next `hold`, a signal ends the process, even while it waits outside Python."""
        self._install(signal.SIG_DFL)
        self.raise_if_received()

    def raise_if_received(self) -> None:
        if self.received:
            # A second signal must not cut the cleaning up short.
            self._is_held = True
            raise Stopped(128 + self.received)

    def _install(self, handler: Any) -> None:
        for number in self._previous:
            signal.signal(number, handler)

    def _handle(self, number: int, _frame: object) -> None:
        if not self.received:
            self.received = number
            for process in self.followers:
                process.terminate()
        if not self._is_held:
            self.raise_if_received()


@contextmanager
def blocked_signals() -> Iterator[None]:
    """Processes that are started meanwhile never see a signal, even one to their whole group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
