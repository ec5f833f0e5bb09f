"""Reading on threads, only so far ahead that memory stays bounded."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

_MOST_THREADS = 8
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def started_ahead(
    pool: Executor, jobs: Iterable[Callable[[], _Result]], lead: int
) -> Iterator[Future[_Result]]:
    """The jobs' futures in order, with `lead` more of them started than were asked for."""
    started: deque[Future[_Result]] = deque()
    for job in jobs:
        started.append(pool.submit(job))
        if len(started) > lead:
            yield started.popleft()
    while started:
        yield started.popleft()


def read_ahead(read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """As `map`, on threads, holding only as many results as there are threads."""
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        for future in started_ahead(pool, (partial(read, item) for item in items), threads):
            yield future.result()
