"""An op's candidates, the decision among them, and the ways to force it and to watch it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.compiler import is_compiling

from mbaops import _compat, native
from mbaops.selection import cache
from mbaops.selection.backend import backend_of
from mbaops.selection.defaults import DEFAULTS
from mbaops.selection.hardware import hardware_of, thread_count
from mbaops.selection.problem import Problem, has_nhwc_strides

Run = Callable[..., Any]
_MOST_REMEMBERED = 1 << 13


class Candidate(NamedTuple):
    """One way to compute an op. All candidates of an op take the same arguments."""

    run: Run
    #: The raw op that it needs, if any. A back end without that op lacks the candidate.
    kernel: str = ""
    #: Whether it can compute a problem. Whether it should is for the table of defaults to say.
    supports: Callable[[Problem], Any] = lambda problem: True


class Decision(NamedTuple):
    """Which candidate ran a call of ``op``, and why.

    ``problem`` is None where the reference had to run, and in a compiled graph.
    """

    op: str
    candidate: str
    reason: str
    problem: Problem | None = None


class Explanation(list[Decision]):
    """Decisions in the order in which they were made. Printing it gives a table."""

    def __str__(self) -> str:
        counts = Counter((d.op, d.candidate, d.reason) for d in self)
        rows = [("calls", "op", "candidate", "reason"), *((n, *k) for k, n in counts.items())]
        return "\n".join("{:>5}  {:<24} {:<12} {}".format(*row) for row in rows)


choices: dict[str, "Choice"] = {}
_explanations: list[Explanation] = []
_forcings: list[dict[str, str]] = []
#: While `tune` runs, the function through which it sees each call and may replace the candidate.
interceptors: list[Callable[["Choice", native.Backend, int, Decision], Run]] = []


class Choice:
    """The candidates of an op. ``stock`` is stock PyTorch, which can compute any problem."""

    def __init__(self, op: str, stock: Run, **others: Candidate) -> None:
        self.op, self.stock = op, stock
        self.candidates = {"stock": Candidate(stock), **others}
        self.forced: str | None = None
        choices[op] = self

    def pick(self, x: Tensor, training: bool = False, **details: Any) -> Run:
        """The candidate for a call whose first input is ``x``. ``details`` set `Problem` fields."""
        backend = backend_of(x)
        if backend is None:
            if not is_compiling() and _explanations:
                _record(self.op, "stock", "no kernel may run on this tensor, or in this mode")
            return self.stock
        # In a trace sizes may be symbolic, so the same rules are traced and nothing is remembered.
        traced = is_compiling() or type(x) is not Tensor
        index = -1 if x.is_cpu else x.device.index
        threads = thread_count() if traced else get_num_threads()
        facts = self.forced, backend, index, threads, x.shape, x.stride(), x.dtype
        if traced:
            decision = _decide(self, *facts, training, **details)
            _record(self.op, decision.candidate, decision.reason)
        else:
            decision = _remembered(self, *facts, training, **details)
            if interceptors:
                return interceptors[-1](self, backend, index, decision)
            for explanation in _explanations:
                explanation.append(decision)
        return self.candidates[decision.candidate].run

    def can_run(self, name: str | None, backend: native.Backend, problem: Problem) -> bool:
        """Whether there is a candidate of this name, and it can compute the problem."""
        if name not in self.candidates:
            return False
        _, kernel, supports = self.candidates[name]
        return (not kernel or kernel in backend.kernels) and bool(supports(problem))


class Form(Choice):
    """A choice between a module's fused forms, which take the module and then its inputs.

    The stock candidate returns None, and the module's ``forward`` then goes on with its definition.
    ``entry`` makes the call of the module that a form's arguments came from, for tuning to time.
    """

    def __init__(
        self, op: str, entry: Run = lambda module, x, *_: module.forward(x), **forms: Candidate
    ) -> None:
        super().__init__(op, lambda *_: None, **forms)
        self.entry = entry


def _decide(
    choice: Choice,
    forced: str | None,
    backend: native.Backend,
    device_index: int,
    threads: int,
    input_shape: torch.Size,
    strides: tuple[int, ...],
    input_dtype: torch.dtype,
    training: bool,
    **details: Any,
) -> Decision:
    hardware = hardware_of(backend, device_index, threads)
    of_input = {
        "dtype": input_dtype,
        "shape": tuple(input_shape),
        "nhwc": has_nhwc_strides(strides),
    }
    problem = Problem(hardware, training=training, **{**of_input, **details})
    if choice.can_run(forced, backend, problem):
        return Decision(choice.op, str(forced), "forced", problem)
    note = f"the forced {forced} cannot run this; " if forced else ""

    cache.load(device_index, *hardware)
    tuned = cache.loaded[cache.machine_key(hardware, device_index)].get(choice.op)
    name = tuned.get(problem.shape_class()) if tuned else None
    if choice.can_run(name, backend, problem):
        return Decision(choice.op, str(name), f"{note}tuned: measured on this machine", problem)
    for name, reason, applies in DEFAULTS[choice.op]:
        if choice.can_run(name, backend, problem) and applies(problem):
            return Decision(choice.op, name, f"{note}default: {reason}", problem)
    return Decision(choice.op, "stock", f"{note}default: no rule favours a kernel here", problem)


_remembered = lru_cache(_MOST_REMEMBERED)(_decide)
#: Where an op that must be very cheap keeps whatever it derives from its decisions, by `call_key`.
remembered_calls: dict[Any, Any] = {}


def call_key(x: Any) -> tuple[Any, ...] | None:
    """All about ``x`` that decisions depend on, or None while each has to be made anew."""
    if type(x) is not Tensor or is_compiling() or _explanations or interceptors:
        return None
    if len(remembered_calls) > _MOST_REMEMBERED:
        remembered_calls.clear()
    return backend_of(x), x.device, get_num_threads(), x.shape, x.stride(), x.dtype


def forget_decisions() -> None:
    """Must be called when the tuned verdicts change."""
    _remembered.cache_clear()
    remembered_calls.clear()


@_compat.run_while_tracing
def _record(op: str, candidate: str, reason: str) -> None:
    for explanation in _explanations:
        explanation.append(Decision(op, candidate, reason))


def candidates() -> dict[str, list[str]]:
    """The names of each op's candidates."""
    import_module("mbaops.nn._fused.networks")  # this imports every module that declares a choice
    return {op: list(choices[op].candidates) for op in sorted(choices)}


@contextmanager
def force(**names: str) -> Iterator[None]:
    """Makes ops run the given candidates, in all threads: ``force(depthwise="nchw")``.

    A call that its candidate cannot compute is decided as usual, and `explain` says so.
    """
    known = candidates()
    for op, name in names.items():
        if op not in known:
            raise ValueError(f"force: no op is named {op!r}; choose from {', '.join(known)}")
        if name not in known[op]:
            options = ", ".join(known[op])
            raise ValueError(f"force: {op} has no candidate {name!r}; choose from {options}")
    _forcings.append(names)
    try:
        _apply_forcings()
        yield
    finally:
        _forcings[:] = [other for other in _forcings if other is not names]
        _apply_forcings()


def _apply_forcings() -> None:
    """The block that was entered last wins. Threads may leave theirs in any order."""
    forced = {op: name for names in _forcings for op, name in names.items()}
    for op, choice in choices.items():
        choice.forced = forced.get(op)
    remembered_calls.clear()


@contextmanager
def explain() -> Iterator[Explanation]:
    """Yields a list that gathers the `Decision` of every call inside the block, in all threads.

    A compiled function makes most of its decisions once, in the call that compiles it.
    """
    _explanations.append(explanation := Explanation())
    try:
        yield explanation
    finally:
        _explanations[:] = [other for other in _explanations if other is not explanation]
