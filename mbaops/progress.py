"""Progress bars and notes on standard error, in which users' text is never read as markup."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_Item = TypeVar("_Item")


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress_bar(enabled: bool = True) -> Progress:
    """A bar that shows only on a terminal, and leaves nothing behind."""
    console = plain_console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not (enabled and console.is_terminal),
    )


def track(items: Iterable[_Item], title: str, total: int, enabled: bool) -> Iterator[_Item]:
    """Yields `items` under a progress bar."""
    bar = progress_bar(enabled)
    if bar.disable:
        yield from items
        return
    with bar:
        yield from bar.track(items, total, description=title)
