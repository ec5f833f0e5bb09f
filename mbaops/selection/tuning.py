"""Times the candidates of every op that a module calls, and keeps the fastest."""

import statistics
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mbaops import native
from mbaops._compat import copy_module
from mbaops.selection import cache
from mbaops.selection.choice import (
    Choice,
    Decision,
    Form,
    Run,
    forget_decisions,
    interceptors,
)
from mbaops.selection.hardware import Hardware
from mbaops.selection.problem import Problem

# A rival has to be this much faster than the default, so that noise changes nothing.
_MARGIN = 1.05
# A candidate that is this much slower than the best after two turns is not timed again.
_HOPELESS = 2
_LEAST_TURNS, _MOST_TURNS, _SECONDS = 5, 100, 0.05


class Timing(NamedTuple):
    """The median seconds of each candidate on a problem, and the one that is used from now on."""

    op: str
    problem: Problem
    seconds: dict[str, float]
    before: str
    chosen: str


@dataclass
class TuningReport:
    """What `tune` timed, and the files that keep its verdicts. Printing it lists the changes."""

    timings: list[Timing] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"{op} on {'x'.join(map(str, problem.shape))}: {chosen} takes "
            f"{1e3 * seconds[chosen]:.3g} ms, and {before} took {1e3 * seconds[before]:.3g} ms"
            for op, problem, seconds, before, chosen in self.timings
            if chosen != before
        ]
        lines.append(f"Timed {len(self.timings)} classes of shapes, and changed {len(lines)}.")
        return "\n".join([*lines, *(f"The choices are kept in {path}" for path in self.files)])


def tune(module: nn.Module, *example_inputs: Any) -> TuningReport:
    """Measures the candidates of each op in ``module(*example_inputs)``, and keeps the choices.

    They hold for similar shapes, in this process and in later ones on the same hardware, thread
    count and versions. Call it as the module will be called: in the same mode, under the same
    autocast, and under ``torch.no_grad()`` for inference. With gradients, backward passes are
    timed too. It runs a copy, so the module, its inputs and the random generators do not change.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"tune: expected a torch.nn.Module, got {type(module).__name__}")
    tuner, module = _Tuner(), copy_module(module)
    inputs = _map_tensors(lambda t: _leaf(t).clone(), example_inputs)
    interceptors.append(tuner.intercept)
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            _step(module, inputs, torch.is_grad_enabled())
    finally:
        interceptors.pop()
    for (hardware, device_index), verdicts in tuner.verdicts.items():
        try:
            tuner.report.files.append(cache.store(hardware, device_index, verdicts))
        except OSError as error:
            warnings.warn(
                f"mbaops.tune: the choices last for this process only: {error}", stacklevel=2
            )
    return tuner.report


class _Tuner:
    def __init__(self) -> None:
        self.report, self.thread = TuningReport(), threading.get_ident()
        self.verdicts: dict[tuple[Hardware, int], cache.Verdicts] = defaultdict(dict)

    def intercept(self, choice: Choice, backend: native.Backend, index: int, made: Decision) -> Run:
        """A function that times the candidates on its arguments, if this class of shapes is new."""
        problem, usual = made.problem, choice.candidates[made.candidate].run
        assert problem is not None
        names = [name for name in choice.candidates if choice.can_run(name, backend, problem)]
        key = problem.shape_class()
        if choice.forced or len(names) < 2 or threading.get_ident() != self.thread:
            return usual
        verdicts = self.verdicts[problem.hardware, index].setdefault(choice.op, {})

        def time_and_run(*arguments: Any) -> Any:
            if key not in verdicts:
                verdicts[key] = made.candidate  # so that a candidate may call its own op
                seconds = _time(choice, names, arguments, problem.training, index)
                best = min(seconds, key=seconds.__getitem__)
                if seconds[best] * _MARGIN < seconds[made.candidate]:
                    verdicts[key] = best
                timing = Timing(choice.op, problem, seconds, made.candidate, verdicts[key])
                self.report.timings.append(timing)
                in_force = cache.loaded[cache.machine_key(problem.hardware, index)]
                in_force.setdefault(choice.op, {})[key] = verdicts[key]
                forget_decisions()
            return usual(*arguments)

        return usual if key in verdicts else time_and_run


def _time(
    choice: Choice, names: list[str], arguments: Any, training: bool, device_index: int
) -> dict[str, float]:
    """Each candidate's median seconds. They take turns, so that a noisy spell slows them all."""

    def seconds(name: str) -> float:
        run = choice.candidates[name].run
        inputs = _map_tensors(_leaf, arguments)
        if isinstance(choice, Form):
            # The module's forward asks this choice again, and has to get the same answer.
            run, choice.forced = choice.entry, name
        try:
            return _seconds(partial(_step, run, inputs, training), device_index)
        finally:
            choice.forced = None

    for name in names:
        seconds(name)  # this first call tunes the ops inside the candidate
    paused, interceptors[:] = interceptors[:], []
    try:
        samples = {name: [seconds(name), seconds(name)] for name in names}
        best = min(map(min, samples.values()))
        rivals = [name for name in names if min(samples[name]) < _HOPELESS * best]
        deadline = time.perf_counter() + _SECONDS
        for turn in range(2, _MOST_TURNS if len(rivals) > 1 else 0):
            if turn >= _LEAST_TURNS and time.perf_counter() > deadline:
                break
            for name in rivals:
                samples[name].append(seconds(name))
    finally:
        interceptors[:] = paused
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(step: Callable[[], None], device_index: int) -> float:
    wait = partial(torch.cuda.synchronize, device_index) if device_index >= 0 else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def _step(run: Run, inputs: Any, training: bool) -> None:
    """Calls ``run``, and in training its backward pass."""
    outputs: list[Tensor] = []
    _map_tensors(outputs.append, run(*inputs))
    if training and (outputs := [out for out in outputs if out.requires_grad]):
        torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])


def _leaf(x: Tensor) -> Tensor:
    """``x`` cut off from its graph, so that a backward pass ends there."""
    return x.detach().requires_grad_(x.requires_grad)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return torch.fx.node.map_aggregate(
        value, lambda item: function(item) if isinstance(item, Tensor) else item
    )
