"""Runs a function in a thread of its own, away from the caller's thread-local state."""

import threading
from collections.abc import Callable
from typing import Any


def in_new_thread(work: Callable[[], Any]) -> Any:
    """``work()``. Unlike an executor, this goes on working after the main thread has ended."""
    outcome: dict[str, Any] = {}

    def run() -> None:
        try:
            outcome["result"] = work()
        except BaseException as error:
            outcome["error"] = error

    thread = threading.Thread(target=run, name="mbaops")
    thread.start()
    thread.join()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]
