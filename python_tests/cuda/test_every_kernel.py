"""Calls that between them launch every CUDA kernel, for compute-sanitizer and for CUDA graphs."""

import re
from functools import partial
from itertools import product

import pytest
import torch

from mbaops import native
from mbaops.selection import force
from mbaops.selection.choice import choices
from python_tests.backends import use_backend
from python_tests.cuda.test_modules import CUDA_BACKENDS
from python_tests.emulator import library
from python_tests.ops.contract import CHANNELS_LAST, all_specs, differentiable, prepare, run

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": CHANNELS_LAST}
# A GPU allows TF32 by default, and float32 then takes other kernels.
with_tf32 = partial(torch.backends.cudnn.flags, enabled=True, deterministic=True, allow_tf32=True)
cases = pytest.mark.parametrize(
    ("spec", "dtype", "layout"),
    [
        pytest.param(spec, DTYPES[dtype], LAYOUTS[layout], id=f"{spec.name}-{dtype}-{layout}")
        for spec, dtype, layout in product(all_specs(), DTYPES, LAYOUTS)
    ],
)


def infer(spec, arguments):
    with torch.no_grad():
        return {"output": spec.op(**arguments)}


def train(spec, arguments):
    return run(spec, spec.op, arguments, lambda out: out.detach().cos())


def calls(spec, dtype, layout, device):
    """Yields a function and its arguments for each example, mode and kernel of an op."""
    kernels = native.backends[device].kernels
    forcings = [
        {op: name}
        for op in spec.choices.split()
        for name, candidate in choices[op].candidates.items()
        if candidate.kernel in kernels
    ]
    for forced, example, mode in product(forcings, spec.examples, (infer, train)):
        with force(**forced):
            yield partial(mode, spec), prepare(spec, example(), dtype, device, layout)


@cases
@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
def test_runs(spec, dtype, layout, backend):
    """The contract suite holds the values. This is short enough for compute-sanitizer."""
    if backend == "cpu" and spec.name != "cap_concat":
        pytest.skip("the next test makes these calls in the emulator")
    spec.require_kernel(backend)
    with with_tf32():
        for function, arguments in calls(spec, dtype, layout, backend):
            assert all(result.isfinite().all() for result in function(arguments).values())


def test_these_calls_launch_every_kernel():
    sources = "".join(path.read_text() for path in (library.ROOT / "csrc/cuda").rglob("*.*"))
    names = set(re.findall(r"__global__[^{;]*?(\w+_kernel)\s*\(", sources))
    assert len(names) == sources.count("__global__"), "name each kernel <something>_kernel"
    with library.emulated(multiprocessors=132):
        library.launched_kernels()
        for spec, dtype, layout in product(all_specs(), DTYPES.values(), LAYOUTS.values()):
            for function, arguments in calls(spec, dtype, layout, "cpu"):
                assert all(result.isfinite().all() for result in function(arguments).values())
        assert names - library.launched_kernels() == {"probe_kernel"}


@cases
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_capture_in_a_cuda_graph(spec, dtype, layout):
    """Capture fails on any synchronisation with the host. The replay sees new inputs."""
    with use_backend("gpu") as device, with_tf32():
        spec.require_kernel(device)
        stream = torch.cuda.Stream()
        for function, static in calls(spec, dtype, layout, device):
            copied = partial(prepare, spec, static, dtype, device, layout)
            graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                function(copied())
                # torch.cuda.graph() would also collect garbage, which takes far longer.
                graph.capture_begin()
                try:
                    actual = function(static)
                finally:
                    graph.capture_end()
                with torch.no_grad():
                    next(iter(differentiable(spec, static).values())).mul_(2)
                expected = function(copied())
                graph.replay()
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.cuda.empty_cache()  # each graph has had a pool of memory to itself
