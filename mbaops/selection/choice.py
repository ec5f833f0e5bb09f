"""An op's candidates, the decision among them, and the ways to force it and to watch it."""

import os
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
from mbaops.selection import cache, first_use
from mbaops.selection.backend import backend_of
from mbaops.selection.defaults import DEFAULTS, wins_anywhere
from mbaops.selection.hardware import Hardware, hardware_of, thread_count
from mbaops.selection.problem import Problem, has_nhwc_strides
from mbaops.selection.sample import Sample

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
    """The candidates of an op. ``stock`` is stock PyTorch, which can compute any problem.

    An op with CUDA kernels has a ``sample``, on which a GPU checks and times them at first use.
    """

    def __init__(
        self, op: str, stock: Run, sample: Sample | None = None, **others: Candidate
    ) -> None:
        self.op, self.stock = op, stock
        self.sample: Any = sample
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
        limits = first_use.limits(index, traced) if backend.on_trial else ()
        facts = self.forced, limits, backend, index, threads, x.shape, x.stride(), x.dtype
        if traced:
            decision = _decide(self, *facts, training, **details)
            _record(self.op, decision.candidate, decision.reason)
        else:
            decision = _remembered(self, *facts, training, **details)
            if interceptors:
                return interceptors[-1](self, backend, index, decision)
            if _explanations:
                _report(decision)
        return self.candidates[decision.candidate].run

    def can_run(self, name: str | None, backend: native.Backend, problem: Problem) -> bool:
        """Whether there is a candidate of this name, and it can compute the problem."""
        if name not in self.candidates:
            return False
        _, kernel, supports = self.candidates[name]
        return (not kernel or kernel in backend.kernels) and bool(supports(problem))

    def may_run(
        self, name: Any, backend: native.Backend, index: int, problem: Problem, capturing: bool
    ) -> bool:
        """`can_run`, and on a GPU whether the candidate has also passed its check."""
        if not self.can_run(name, backend, problem):
            return False
        if not (backend.on_trial and self.sample and name != "stock"):
            return True
        return _is_sound(self.op, name, index, problem.variant(), capturing, *problem.hardware)


@_compat.run_while_tracing
def _is_sound(op: str, name: str, index: int, variant: Any, capturing: bool, *facts: Any) -> bool:
    return first_use.is_sound(choices[op], name, Hardware._make(facts), index, variant, capturing)


class Form(Choice):
    """A choice between a module's fused forms, which take the module and then its inputs.

    The stock candidate returns None, and the module's ``forward`` then goes on with its definition.
    ``entry`` makes the call of the module that a form's arguments came from, for tuning to time.
    """

    def __init__(
        self, op: str, entry: Run = lambda module, x, *_: module.forward(x), **forms: Candidate
    ) -> None:
        super().__init__(op, lambda *_: None, None, **forms)
        self.entry = entry


def _decide(
    choice: Choice,
    forced: str | None,
    limit_fields: tuple[bool, ...],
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
    limits, op = first_use.Limits(*limit_fields), choice.op

    def may_run(name: str | None) -> bool:
        return choice.may_run(name, backend, device_index, problem, limits.capturing)

    if may_run(forced):
        return Decision(op, str(forced), "forced", problem)
    note = f"the forced {forced} cannot run this; " if forced else ""
    measured = f"{note}tuned: measured on this machine"
    tuned = ""
    if not limits.deterministic and cache.has_verdicts(op, device_index, *hardware):
        tuned = cache.verdict(op, problem.shape_class(), device_index, *hardware)
    if may_run(tuned):
        return Decision(op, tuned, measured, problem)
    may_time = backend.on_trial and not (tuned or any(limit_fields))
    for name, reason, applies in DEFAULTS[op]:
        if not (choice.can_run(name, backend, problem) and applies(problem)):
            continue
        if not may_run(name):
            note += f"{name} has not passed its check; "
        elif may_time and _is_contested(choice, name):
            rivals = [n for n in choice.candidates if n not in (name, "stock") and may_run(n)]
            name = first_use.fastest(choice, [name, *rivals], problem, device_index)
            forget_decisions()
            return Decision(op, name, measured, problem)
        else:
            return Decision(op, name, f"{note}default: {reason}", problem)
    return Decision(op, "stock", f"{note}default: no rule favours a kernel here", problem)


def _is_contested(choice: Choice, default: str) -> bool:
    """Whether stock PyTorch might beat the default on some GPU, and the user allows a timing."""
    if default == "stock" or not choice.sample or os.environ.get("MBAOPS_AUTOTUNE") == "0":
        return False
    return not wins_anywhere(choice.op)


_remembered = lru_cache(_MOST_REMEMBERED)(_decide)
#: Where an op that must be very cheap keeps whatever it derives from its decisions, by `call_key`.
remembered_calls: dict[Any, Any] = {}


def call_key(x: Any) -> tuple[Any, ...] | None:
    """All about ``x`` that decisions depend on, or None while each has to be made anew."""
    if type(x) is not Tensor or is_compiling() or _explanations or interceptors:
        return None
    if len(remembered_calls) > _MOST_REMEMBERED:
        remembered_calls.clear()
    backend = backend_of(x)
    limits = backend and backend.on_trial and first_use.limits(x.get_device(), False)
    return backend, limits, x.device, get_num_threads(), x.shape, x.stride(), x.dtype


def forget_decisions() -> None:
    """Must be called when the tuned verdicts change."""
    _remembered.cache_clear()
    remembered_calls.clear()


def _report(decision: Decision) -> None:
    for explanation in () if first_use.this_thread.runs_trials else _explanations:
        explanation.append(decision)


@_compat.run_while_tracing
def _record(op: str, candidate: str, reason: str) -> None:
    _report(Decision(op, candidate, reason))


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
