"""What happens the first time that a kind of GPU meets a kernel: a check, and perhaps a timing.

The tuning cache keeps both verdicts, so each is made once for all processes.
"""

import re
import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from mbaops import _compat
from mbaops.selection import cache, stopwatch
from mbaops.selection.hardware import Hardware
from mbaops.selection.problem import Problem
from mbaops.selection.trial import CPU, Results, Trial, WrongResultError, compare
from mbaops.threads import in_new_thread

if TYPE_CHECKING:
    from mbaops.selection.choice import Choice

_CHECKS, _PASSED = "checks", "passed"
_SECONDS_OF_TIMING = 0.01
# How torch's allocators, CUDA, cuBLAS and cuDNN say that memory has run out.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED")

_one_at_a_time = threading.Lock()
_warned: set[tuple[str, str]] = set()
_being_checked: set[str] = set()


class _Thread(threading.local):
    runs_trials = False


this_thread = _Thread()


class Limits(NamedTuple):
    """What the state of the program forbids a decision to do."""

    #: No measured time may decide, since it could differ between two runs.
    deterministic: bool = False
    #: Nothing may run, since a CUDA graph would record it.
    capturing: bool = False
    #: Nothing may be timed: in a trace, or within another op's trial.
    indirect: bool = False


@_compat.run_while_tracing
def limits(device_index: int, traced: bool) -> tuple[bool, bool, bool]:
    """The fields of the present `Limits`."""
    return (
        torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic,
        device_index >= 0 and torch.cuda.is_current_stream_capturing(),
        traced or this_thread.runs_trials,
    )


def _apart(work: Callable[[], Any], device_index: int) -> Any:
    """Runs ``work`` in a new thread, which the caller's modes and hooks do not reach.

    Those are autocast, inference mode, checkpointing's hooks, FLOP counters and the like.
    """

    def run() -> Any:
        this_thread.runs_trials = True
        if device_index >= 0:
            torch.cuda.set_device(device_index)  # a new thread starts on the first GPU
        # The caller may itself be the thread to which autograd would hand a backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            return work()

    stopwatch.wait_for(device_index)  # so that an earlier fault is raised here, and blames no trial
    return in_new_thread(run)


def _device(index: int) -> torch.device:
    return torch.device("cuda", index) if index >= 0 else CPU


def _keep(problem: Problem, index: int, section: str, key: str, verdict: str) -> None:
    cache.in_force(problem.hardware, index).setdefault(section, {})[key] = verdict
    with suppress(OSError):  # the next process will then make the trial again
        cache.store(problem.hardware, index, {section: {key: verdict}})


def _check_key(choice: "Choice", name: str, problem: Problem) -> str:
    return f"{choice.op} {name} {problem.variant()}"


def _failure(error: Exception) -> str:
    """What to hold against a kernel. A lack of memory is no fault of its, and is raised again."""
    if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
        raise error
    return str(error) if isinstance(error, WrongResultError) else f"it raised {error!r:.300}"


def _warn(op: str, name: str, failure: str) -> None:
    if (op, name) not in _warned:
        _warned.add((op, name))
        warnings.warn(
            f"mbaops: the kernel {name!r} of {op} failed its check on this GPU ({failure}). It is "
            "not used where it failed, so your results are right, but they may come more slowly",
            stacklevel=1,
        )


def _check(choice: "Choice", name: str, problems: list[Problem], index: int) -> str:
    """Compares a candidate on the device with stock PyTorch on the CPU, in float32 at least."""
    candidate = choice.candidates[name]
    try:
        if not (problems := [problem for problem in problems if candidate.supports(problem)]):
            return "it takes no small input"
        for problem in problems:
            actual = Trial(choice.sample, problem, _device(index), CPU).run(candidate.run)
            wide = torch.promote_types(problem.dtype, torch.float32)
            expected = Trial(choice.sample, problem, CPU, CPU, wide).run(choice.stock)
            compare(actual, expected, problem.dtype)
    except Exception as error:
        return _failure(error)
    return _PASSED


def is_sound(
    choice: "Choice", name: str, hardware: Hardware, index: int, variant: Any, capturing: bool
) -> bool:
    """Whether a candidate has passed its check for a `Problem.variant`, which it now may take."""
    problems = Problem.small_ones(hardware, variant)
    key = _check_key(choice, name, problems[0])
    with nullcontext() if this_thread.runs_trials else _one_at_a_time:
        if key in _being_checked:
            return True  # the candidate calls its own op
        verdict = cache.in_force(hardware, index).get(_CHECKS, {}).get(key)
        if verdict is None and not capturing:
            _being_checked.add(key)
            try:
                verdict = _apart(partial(_check, choice, name, problems, index), index)
            finally:
                _being_checked.remove(key)
            _keep(problems[0], index, _CHECKS, key, verdict)
    if verdict not in (None, _PASSED):
        _warn(choice.op, name, verdict)
    return verdict == _PASSED


def _check_as_timed(choice: "Choice", name: str, trial: Any, stock: Results) -> None:
    """Compares a candidate with the results of stock PyTorch in the same dtype."""
    own = trial()
    actual, dtype = own.run(choice.candidates[name].run), own.draw.problem.dtype
    try:
        compare(actual, stock, dtype)
    except WrongResultError:
        # Stock may be the one that is off: some of its backward passes add up in the half type.
        wider = torch.float32 if dtype.itemsize == 2 else torch.float64
        compare(actual, trial(wider).run(choice.stock), dtype, stock)


def _race(choice: "Choice", names: list[str], problem: Problem, index: int) -> dict[str, Any]:
    """Each candidate's seconds, or the way in which it failed at this size."""
    trial = partial(Trial, choice.sample, problem, _device(index), _device(index))
    stock, failures = trial().run(choice.stock), {}
    for name in names:
        try:
            _check_as_timed(choice, name, trial, stock)
        except Exception as error:
            failures[name] = _failure(error)
            _keep(problem, index, _CHECKS, _check_key(choice, name, problem), failures[name])
            stopwatch.wait_for(index)  # after a fault this raises, so no other kernel is blamed
    del stock
    run = trial().run
    steps = {
        n: partial(run, choice.candidates[n].run) for n in (*names, "stock") if n not in failures
    }
    return stopwatch.race(steps, index, _SECONDS_OF_TIMING) | failures


def fastest(choice: "Choice", names: list[str], problem: Problem, index: int) -> str:
    """Times stock PyTorch and the candidates ``names``, of which the first is the default.

    A large map takes other paths through a kernel than a small one, so this checks them again.
    """
    key, verdicts = problem.shape_class(), cache.in_force(problem.hardware, index)
    with _one_at_a_time:
        if known := verdicts.get(choice.op, {}).get(key):
            return known  # another thread has just timed it
        try:
            found = _apart(partial(_race, choice, names, problem.for_timing(), index), index)
        except RuntimeError:
            # Memory has run out, or stock refuses the problem. The call itself may yet succeed, and
            # a later process tries again.
            stopwatch.wait_for(index)  # a fault of the GPU's is raised, since no call can succeed
            return verdicts.setdefault(choice.op, {}).setdefault(key, names[0])
        seconds = {name: time for name, time in found.items() if isinstance(time, float)}
        best = stopwatch.winner(seconds, next(iter(seconds)))
        _keep(problem, index, choice.op, key, best)
        for name in found.keys() - seconds.keys():
            _warn(choice.op, name, found[name])
        return best
