"""A row of the table of defaults."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mbaops.selection.problem import Problem


class Rule(NamedTuple):
    candidate: str
    #: Why the candidate wins, as `explain` shows it.
    reason: str
    applies: Callable[[Problem], Any] = lambda p: True


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


ONE_PASS = [Rule("kernel", "it replaces several passes over memory with one")]
