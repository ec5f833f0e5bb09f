"""Every candidate of every op keeps the contract, whether or not this machine would choose it."""

import pytest
import torch

from mbaops import native
from mbaops.selection import explain, force
from mbaops.selection.choice import choices
from python_tests.backends import BACKENDS
from python_tests.ops.contract import (
    CHANNELS_LAST,
    RawCalls,
    all_specs,
    assert_accurate,
    check,
    prepare,
)

CASES = [
    pytest.param(spec, op, name, id=f"{spec.name}-{op}-{name}")
    for spec in all_specs()
    for op in spec.choices.split()
    for name in choices[op].candidates
]


def with_mild_kink(arguments, dtype):
    """In a half type, the few values that round across a sharp PReLU would decide the error."""
    if dtype.itemsize == 2 and arguments.get("slope") is not None:
        arguments["slope"] = 1 + arguments["slope"] / 100
    return arguments


def check_inference(spec, arguments, device, layout):
    given = prepare(spec, arguments, torch.float32, device, layout)
    with torch.no_grad():
        expected = spec.reference(**prepare(spec, given, torch.float64))
        assert_accurate({"output": spec.op(**given)}, {"output": expected}, torch.float32)


@pytest.mark.parametrize("backend", [b for b in BACKENDS if b != "emulator_reverse"], indirect=True)
@pytest.mark.parametrize(("spec", "op", "name"), CASES)
def test_a_forced_candidate_runs_and_is_right(spec, op, name, backend):
    kernel, library = choices[op].candidates[name].kernel, native.backends[backend]
    if kernel and kernel not in library.kernels:
        pytest.skip(f"this back end lacks {kernel}")
    if not kernel and library.name not in (native.instruction_set, "cuda"):
        pytest.skip("it is the same code with every instruction set")
    if (
        kernel == "mrb_mma_forward"
        and backend == "cuda"
        and torch.cuda.get_device_capability() < (8, 0)
    ):
        pytest.skip("it needs sm_80")
    if (op, name) == ("omrb", "matmul") and library.name != "cuda":
        pytest.skip("only a GPU has this candidate")
    if op.startswith("dense_conv") and name == "matmul" and library.name == "cuda":
        pytest.skip("in float32, which is this spec's dtype, a GPU keeps to cuDNN")
    # A forced stock candidate is as accurate in half types as stock is, which says nothing.
    others = [dtype for dtype in spec.dtypes if dtype != torch.float32 and kernel]
    with force(**{op: name}), explain() as decisions, RawCalls() as recorder:
        for index, example in enumerate(spec.examples):
            for turn, layout in enumerate((torch.contiguous_format, CHANNELS_LAST), index):
                check_inference(spec, example(), backend, layout)
                for dtype in (torch.float32, *others[turn % max(len(others), 1) :][:1]):
                    torch.manual_seed(0)
                    check(spec, with_mild_kink(example(), dtype), dtype, backend, layout)
    ran = {(d.candidate, d.reason) for d in decisions if d.op == op}
    assert (name, "forced") in ran
    assert not kernel or kernel in recorder.names
