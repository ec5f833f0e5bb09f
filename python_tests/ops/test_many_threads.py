"""Counts how the CPU kernels share the benchmark's large shapes among 16 and 64 threads.

The counts need no more than one core. They say nothing about memory bandwidth, or about waiting.
"""

from functools import cache

import pytest
import torch

import mbaops
from mbaops import native
from mbaops.benchmarks.case import select
from mbaops.benchmarks.contenders import LAYOUTS, Setting, make_step
from mbaops.benchmarks.timing import peak_bytes
from python_tests.ops.contract import error
from python_tests.ops.jobs import LEAST_WORK, RecordJobs

_BOTH = ["carafe/2x", "norm_prelu", *(f"depthwise/{n}" for n in ("1x32x", "2x", "4x", "8x"))]
_NCHW = ["cap_concat", "loss/4x", "loss/dice", "argmax", "esp", "dbaspp"]
_CASES = {
    "nchw": [*_BOTH, *_NCHW, "espnet/1x3x512", "espnet_dbaspp/1x3x512"],
    "nhwc": [*_BOTH, "dense_conv/1x", "mrb/1x", "omrb", "mpfa/1x", "mba_aspp/1x"],
}
# A large call can wake 64 threads. Vectors of four lanes count twice as much work for it as AVX2's.
_LARGE = 64 * LEAST_WORK * (1 if native.instruction_set.startswith("avx") else 2)
_MOST_IMBALANCE, _MOST_WORK = 1.25, 1.1
# These miss the target at 64 threads, as docs/architecture.md explains.
_MOST_WORK_AT_64 = {"carafe_forward": 1.14, "carafe_backward": 1.32, "attention_forward": 1.11}


def _record(step, threads):
    """The step's results, its calls of our kernels, and its peak memory."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    results = []
    with RecordJobs() as jobs:
        memory = peak_bytes(lambda: results.extend(step()))
    torch.set_num_threads(1)
    return results, jobs.calls, memory + jobs.kept_bytes


def _sharing_misses(calls, alone, threads):
    least = {(call.name, call.shapes): call.work for call in alone}
    for call in calls:
        name = f"{call.name} of {call.shapes}"
        if (shares := call.imbalance(threads)) > _MOST_IMBALANCE:
            yield f"{name}: one of {threads} threads does {shares:.2f} shares"
        work = least.get((call.name, call.shapes), 0)
        most = _MOST_WORK_AT_64.get(call.name, _MOST_WORK) if threads == 64 else _MOST_WORK
        if work > _LARGE and call.work > most * work:
            yield f"{name}: {threads} threads do {call.work / work:.2f} times the work"
    # Where a rule chooses other kernels for many threads, only the totals can be compared.
    if any((call.name, call.shapes) not in least for call in calls):
        ratio = sum(call.work for call in calls) / sum(call.work for call in alone)
        if ratio > _MOST_WORK:
            yield f"{threads} threads do {ratio:.2f} times the work in all"


def _misses(workload, setting, layout):
    given = workload.inputs, setting, LAYOUTS[layout]
    frozen = isinstance(workload.ours, torch.nn.Module) and not setting.train
    step = make_step(workload.ours, *given, **({"transform": mbaops.freeze} if frozen else {}))
    if frozen:
        step()  # packs the weights

    @cache
    def stock_memory():
        stock = make_step(workload.stock, *given, stock=True)
        if setting.train:
            stock()  # makes the output's gradient, which later calls keep
        return peak_bytes(stock)

    expected, alone, _ = _record(step, 1)
    assert any(call.work > 16 * LEAST_WORK for call in alone)
    for threads in (16, 64):
        results, calls, memory = _record(step, threads)
        for found, wanted in zip(results, expected, strict=True):
            assert torch.equal(found, wanted) or error(found, wanted) < 1e-4
        # Stock is slow to run, and needs at least the memory of the results.
        if memory > 2 * sum(t.nbytes for t in results) and memory > 2 * stock_memory():
            yield f"{threads} threads need {memory / stock_memory():.2f} times stock's memory"
        yield from _sharing_misses(calls, alone, threads)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("case", "layout"),
    [(case, layout) for layout, names in _CASES.items() for case in select(names)],
    ids=lambda value: getattr(value, "name", value),
)
def test_many_threads(case, layout):
    torch.set_num_threads(1)
    workload = case.build()
    # An op's training step includes its forward pass. A frozen module runs other kernels.
    modes = case.targets if isinstance(workload.ours, torch.nn.Module) else [max(case.targets)]
    found = [miss for mode in modes for miss in _misses(workload, Setting(mode == "train"), layout)]
    assert not found, "\n".join(dict.fromkeys(found))
