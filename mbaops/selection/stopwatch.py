"""Times rival candidates fairly."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

# A candidate that is this much slower than the best after two turns is not timed again.
_HOPELESS = 2
_LEAST_TURNS, _MOST_TURNS = 5, 100
# A GPU runs one call while the host prepares the next, and only several calls in a row show that.
_CALLS_IN_A_ROW = 4


def wait_for(device_index: int) -> None:
    """Returns once this thread's stream on a GPU is idle. The CPU's index is -1."""
    if device_index >= 0:
        # Waiting for the whole device is an error while any thread captures a CUDA graph.
        torch.cuda.current_stream(device_index).synchronize()


def _seconds(step: Callable[[], object], device_index: int) -> float:
    calls = _CALLS_IN_A_ROW if device_index >= 0 else 1
    wait_for(device_index)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait_for(device_index)
    return (time.perf_counter() - start) / calls


def race(
    steps: Mapping[str, Callable[[], object]], device_index: int, seconds: float
) -> dict[str, float]:
    """Each warm step's median seconds. They take turns, so that a noisy spell slows them all."""
    samples = {name: [_seconds(steps[name], device_index) for _ in range(2)] for name in steps}
    best = min(map(min, samples.values()))
    rivals = [name for name in steps if min(samples[name]) < _HOPELESS * best]
    deadline = time.perf_counter() + seconds
    for turn in range(2, _MOST_TURNS if len(rivals) > 1 else 0):
        if turn >= _LEAST_TURNS and time.perf_counter() > deadline:
            break
        for name in rivals:
            samples[name].append(_seconds(steps[name], device_index))
    return {name: statistics.median(times) for name, times in samples.items()}


def winner(seconds: Mapping[str, float], incumbent: str) -> str:
    """The fastest candidate. It has to beat the incumbent by 5%, so that noise changes nothing."""
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[best] * 1.05 < seconds[incumbent] else incumbent
