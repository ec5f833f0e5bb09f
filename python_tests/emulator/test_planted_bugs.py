"""The emulator can fail, and its counts are those worked out by hand."""

import ctypes

import pytest
import torch

from python_tests.emulator.library import emulated, load
from python_tests.emulator.planted_bugs import outcome

BUGS = {
    "none": "correct",
    "missing barrier": "wrong result",
    "missing commit": "wrong result",
    "early wait": "wrong result",
    "unwritten shared memory": "wrong result",
    "misaligned pack": "misaligned",
    "read past the end": "outside every tensor",
    "read far away": "outside every tensor",
    "write before the start": "outside every tensor|a race",
    "shared overrun": "outside the block's shared memory",
    "race between blocks": "a race",
    "early return": "threads diverge",
    "divergent barrier": "threads diverge",
    "divergent shuffle": "threads diverge",
    "tall grid": "invalid configuration",
    "too many threads": "invalid configuration",
    "no opt-in": "invalid argument",
}


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize(("bug", "expected"), BUGS.items(), ids=BUGS)
def test_bug_is_caught(bug, expected, reverse):
    with emulated(reverse=reverse):
        found = outcome(load(), bug)
        assert any(words in found for words in expected.split("|")), found
        assert outcome(load(), "none") == "correct"


def test_both_orders_are_needed():
    for reverse, expected in [(False, "correct"), (True, "wrong result")]:
        with emulated(reverse=reverse):
            assert outcome(load(), "barrier that one order hides") == expected


def test_shared_memory_is_limited_by_the_architecture():
    for architecture, expected in [(75, "invalid argument"), (90, "correct")]:
        with emulated(architecture=architecture):
            assert expected in outcome(load(), "too much shared memory")


@pytest.mark.parametrize(
    ("stride", "sectors", "wavefronts"), [(1, 4, 1), (2, 8, 2), (32, 32, 32), (33, 32, 1)]
)
def test_counts(stride, sectors, wavefronts):
    values = torch.zeros(32 * stride)
    with emulated(count_traffic=True) as counters:
        load().emulator_run_strided(ctypes.c_void_p(values.data_ptr()), stride)
    assert counters.global_bytes == 128
    assert counters.request_sectors == counters.block_sectors == counters.launch_sectors == sectors
    assert (counters.shared_wavefronts, counters.bank_conflicts) == (wavefronts, wavefronts - 1)
