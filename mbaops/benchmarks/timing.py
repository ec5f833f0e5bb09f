"""Time, peak memory, and the two rates that set a floor."""

import os
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from mbaops._compat import keep_gpu_busy

Step = Callable[[], Any]
_LEAST_TURNS, _MOST_TURNS = 5, 40
_TURN_SECONDS = 0.01


@cache
def _cache_filler(device: str) -> torch.Tensor:
    return torch.zeros(64 << 20, dtype=torch.float32, device=device)


def _host_seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _cpu_seconds(step: Step) -> float:
    """Repeats a short call in which the heap grew, since its page faults would be timed."""
    for _ in range(4):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = _host_seconds(step)
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 64 or seconds > 0.2:
            break
    return seconds


def _wait_for_idle_threads() -> None:
    """A library's threads spin for a while after its work, which would slow another library's."""
    for _ in range(25):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _device_seconds(step: Step, device: str, host_seconds: float) -> float:
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU waits until the host has queued the whole step, so that no Python is timed.
    keep_gpu_busy(int(host_seconds * 3e9))
    # Reading evicts the inputs from the L2 cache. Writing would leave the step lines to flush.
    _cache_filler(device).sum()
    stream = torch.cuda.current_stream(device)
    begin.record(stream)
    step()
    end.record(stream)
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3


def _timer(step: Step, device: str) -> Callable[[], float]:
    """Warms a step up, and returns the function that times one call of it."""
    step()
    if device == "cpu":
        return partial(_cpu_seconds, step)
    return partial(_device_seconds, step, device, _host_seconds(step))


def back_to_back(step: Step, device: str) -> float:
    """The seconds for each of many calls in a row, which is the slower of the host and the GPU."""
    torch.cuda.synchronize(device)
    start, calls = time.perf_counter(), 0
    while calls < _LEAST_TURNS or (calls < _MOST_TURNS and time.perf_counter() < start + 0.002):
        step()
        calls += 1
    torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def time_in_turns(
    steps: Mapping[str, Step], device: str = "cpu", seconds: float = 2.0
) -> dict[str, float]:
    """Each step's median time in seconds. They take turns, so that a noisy spell slows them all.

    A turn repeats a short step for 10 ms. A GPU's own clock varies so little that it gets only the
    fewest turns, and shorter ones.
    """
    timers = {name: _timer(step, device) for name, step in steps.items()}
    seconds, turn_seconds = (seconds, _TURN_SECONDS) if device == "cpu" else (0, _TURN_SECONDS / 10)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + seconds
    for turn in range(_MOST_TURNS):
        if turn >= _LEAST_TURNS and time.perf_counter() > deadline:
            break
        for name, timer in timers.items():
            if device == "cpu":
                _wait_for_idle_threads()
            until, times = time.perf_counter() + turn_seconds, [timer()]
            while time.perf_counter() < until:
                times.append(timer())
            samples[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(step: Step, device: str = "cpu") -> int:
    """The most memory that a step holds from torch's allocator at once, its results included."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # The profiler would log each start and stop.
    with (
        patch.dict(os.environ, KINETO_LOG_LEVEL="6"),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace,
    ):
        step()
    events = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    held = peak = 0
    for _, change in sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"):
        held += change
        peak = max(peak, held)
    return peak


@cache
def copy_bandwidth(device: str, traffic: int) -> float:
    """Bytes read and written a second, in a copy that moves ``traffic`` bytes in all."""
    source = torch.ones(max(traffic // 8, 1), device=device)
    target = source.clone()
    return 8 * source.numel() / time_in_turns({"": lambda: target.copy_(source)}, device, 0.1)[""]


@cache
def multiply_rate(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of the faster of a large matrix product and a wide convolution."""
    side = 1024 if device == "cpu" else 8192
    a = torch.randn(side, side, device=device, dtype=dtype)
    x = a.view(1, 32, -1, side // 4).permute(0, 3, 1, 2)
    weight = a.new_ones(256, side // 4, 3, 3).contiguous(memory_format=torch.channels_last)
    times = time_in_turns({"mm": lambda: a @ a, "conv": lambda: F.conv2d(x, weight)}, device, 0.2)
    conv_flops = 2 * weight.numel() * (x.shape[2] - 2) * (x.shape[3] - 2)
    return max(2 * side**3 / times["mm"], conv_flops / times["conv"])
