"""Times the candidates of every op that a module calls, and keeps the fastest."""

import threading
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
from mbaops.selection import cache, stopwatch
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

_SECONDS = 0.05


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
        if choice.forced or threading.get_ident() != self.thread:
            return usual
        names = [n for n in choice.candidates if choice.may_run(n, backend, index, problem, False)]
        if len(names) < 2:
            return usual
        key = problem.shape_class()
        verdicts = self.verdicts[problem.hardware, index].setdefault(choice.op, {})

        def time_and_run(*arguments: Any) -> Any:
            if key not in verdicts:
                verdicts[key] = made.candidate  # so that a candidate may call its own op
                seconds = _time(choice, names, arguments, problem.training, index)
                verdicts[key] = stopwatch.winner(seconds, made.candidate)
                timing = Timing(choice.op, problem, seconds, made.candidate, verdicts[key])
                self.report.timings.append(timing)
                in_force = cache.in_force(problem.hardware, index)
                in_force.setdefault(choice.op, {})[key] = verdicts[key]
                forget_decisions()
            return usual(*arguments)

        return usual if key in verdicts else time_and_run


def _time(
    choice: Choice, names: list[str], arguments: Any, training: bool, device_index: int
) -> dict[str, float]:
    """Each candidate's median seconds."""

    def step(name: str) -> None:
        run = choice.candidates[name].run
        if isinstance(choice, Form):
            # The module's forward asks this choice again, and has to get the same answer.
            run, choice.forced = choice.entry, name
        try:
            _step(run, _map_tensors(_leaf, arguments), training)
        finally:
            choice.forced = None

    for name in names:
        step(name)  # this first call tunes the ops inside the candidate
    paused, interceptors[:] = interceptors[:], []
    try:
        return stopwatch.race({name: partial(step, name) for name in names}, device_index, _SECONDS)
    finally:
        interceptors[:] = paused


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
