"""Every CUDA kernel is checked before it is used, and passes that check."""

from contextlib import contextmanager

import pytest
import torch

import mbaops
from mbaops.selection.choice import choices
from mbaops.selection.trial import Trial
from python_tests.backends import on_trial
from python_tests.cuda.test_modules import CUDA_BACKENDS, MODULES
from python_tests.ops.contract import CHANNELS_LAST, RawCalls, all_specs, prepare, run

pytestmark = [
    pytest.mark.filterwarnings("error:mbaops"),
    pytest.mark.parametrize("backend", CUDA_BACKENDS),
]


@contextmanager
def all_checked(monkeypatch, backend, timed):
    """Requires that each raw op which the block calls has also run in a trial."""
    tried, run_trial = set(), Trial.run

    def recording(trial, candidate):
        with RawCalls() as recorder:
            results = run_trial(trial, candidate)
        tried.update(recorder.names)
        return results

    monkeypatch.setattr(Trial, "run", recording)
    with on_trial(backend, timed) as device, RawCalls() as used:
        yield device
    assert tried and used.names <= tried


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spec", all_specs(), ids=lambda spec: spec.name)
def test_an_op_passes_its_check_and_is_timed(monkeypatch, backend, spec, dtype):
    layout = CHANNELS_LAST if dtype == torch.bfloat16 else torch.contiguous_format
    with all_checked(monkeypatch, backend, timed=True) as device:
        spec.require_kernel(device)
        assert any(choices[op].sample for op in spec.choices.split())
        run(spec, spec.op, prepare(spec, spec.examples[0](), dtype, device, layout))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_runs_only_kernels_that_were_checked(monkeypatch, backend, name):
    build, shape = MODULES[name]
    with all_checked(monkeypatch, backend, timed=False) as device:
        module, x = build().to(device), torch.randn(shape, device=device)
        module(x.requires_grad_()).sum().backward()
        with torch.no_grad(), torch.autocast(device, torch.float16):
            mbaops.freeze(module)(x.contiguous(memory_format=CHANNELS_LAST))
