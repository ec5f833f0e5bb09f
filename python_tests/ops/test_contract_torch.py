"""What every op promises to the rest of PyTorch. None of it depends on the instruction set."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import mbaops
from python_tests.backends import use_backend
from python_tests.ops.contract import (
    CHANNELS_LAST,
    all_specs,
    assert_accurate,
    differentiable,
    error,
    exact,
    map_tensors,
    prepare,
    run,
    tensors_of,
    upstream,
)

pytestmark = pytest.mark.parametrize("spec", all_specs(), ids=lambda spec: spec.name)


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """The GPU comes without TF32, which could not meet the limits of float32."""
    with use_backend("gpu") if request.param == "cuda" else nullcontext():
        yield request.param


class RawCalls(TorchDispatchMode):
    """Records the calls of mbaops' raw ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mbaops":
            self.calls.append((op, map_tensors(lambda t: t.detach().clone(), args)))
        return op(*args, **(kwargs or {}))


def example(spec, device="cpu", layout=torch.contiguous_format):
    return prepare(spec, spec.examples[0](), torch.float32, device, layout)


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_opcheck(spec, device, layout):
    spec.require_kernel(device)
    with RawCalls() as recorder:
        run(spec, spec.op, example(spec, device, layout))
    assert recorder.calls, "no kernel ran"
    for op, args in recorder.calls:
        torch.library.opcheck(op, args)


def test_use_reference_runs_no_kernel(spec):
    with RawCalls() as recorder, mbaops.use_reference():
        actual = run(spec, spec.op, arguments := example(spec))
    assert not recorder.calls
    assert actual["output"].shape == exact(spec, arguments)["output"].shape


def test_compiles_whole_with_inductor(spec, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda **arguments: spec.op(**arguments), fullgraph=True)
    arguments = example(spec, device, CHANNELS_LAST)
    expected = exact(spec, arguments)
    assert_accurate(run(spec, compiled, arguments), expected, torch.float32)


def test_compiled_graph_holds_the_kernel_at_any_size(spec):
    torch.compiler.reset()
    compiled = torch.compile(spec.op, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = example(spec)
    expected = exact(spec, arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = run(spec, compiled, arguments)
    assert_accurate(actual, expected, torch.float32)
    assert any(event.name.startswith("mbaops::") for event in profile.events())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_autocast_takes_half_features_with_float_operands(spec, device, dtype):
    arguments = example(spec, device)
    first = next(iter(arguments))
    arguments[first] = map_tensors(lambda t: t.to(dtype), arguments[first])
    expected = exact(spec, arguments)
    actual = run(spec, torch.autocast(device, dtype)(spec.op), arguments)
    if actual["output"].dim() == 4:
        assert actual["output"].dtype == dtype
    assert error(actual["output"], expected["output"]) < 4 * torch.finfo(dtype).eps
    for name, leaf in differentiable(spec, arguments).items():
        assert actual.get(f"gradient of {name}", leaf).dtype == leaf.dtype


def test_meta_tensors(spec):
    out = spec.op(**example(spec, "meta"))
    assert out.is_meta
    assert out.shape == spec.op(**example(spec)).shape


def test_flop_counter_sees_at_least_half_of_stock(spec):
    counts = []
    for function in (spec.op, spec.reference):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            function(**example(spec))
        counts.append(counter.get_total_flops())
    assert counts[0] >= counts[1] / 2


def test_export_lowers_to_stock_ops(spec):
    arguments = example(spec)
    tensors = {name: value for name, value in arguments.items() if tensors_of(value)}

    class Module(torch.nn.Module):
        def forward(self, given):
            return spec.op(**arguments | given)

    program = torch.export.export(Module(), (map_tensors(torch.clone, tensors),))
    assert "ops.mbaops" not in program.graph_module.code
    expected = spec.reference(**map_tensors(torch.clone, arguments))
    torch.testing.assert_close(program.module()(tensors), expected)


def test_forward_mode_derivatives(spec):
    arguments = prepare(spec, spec.examples[0](), torch.float64)
    if not spec.op(**map_tensors(torch.clone, arguments)).is_floating_point():
        pytest.skip("the output is discrete")
    x = tensors_of(arguments)[0]

    def tangent(function):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, upstream(x))
            out = function(**map_tensors(lambda t: dual if t is x else t.clone(), arguments))
            return torch.autograd.forward_ad.unpack_dual(out).tangent

    torch.testing.assert_close(tangent(spec.op), tangent(spec.reference))


def test_empty_batch(spec, device):
    def emptied():
        torch.manual_seed(0)
        arguments = example(spec, device)
        for name in spec.batched or list(arguments)[:1]:
            arguments[name] = map_tensors(lambda t: t[:0].clone(), arguments[name])
        return arguments

    expected = run(spec, spec.reference, emptied())
    torch.testing.assert_close(run(spec, spec.op, emptied()), expected, equal_nan=True)


def test_errors_name_the_argument(spec):
    first = next(iter(example(spec)))

    def spoil_first(change):
        return lambda arguments: {first: map_tensors(change, arguments[first])}

    for change, pattern in [
        (spoil_first(lambda t: t[None]), f"{first}.* must have shape"),
        (spoil_first(lambda t: t.long()), f"{first}.* must have dtype"),
        (spoil_first(lambda t: t.tolist()), f"{first}.* must be a tensor"),
        *spec.errors,
    ]:
        arguments = example(spec)
        with pytest.raises((TypeError, ValueError), match=pattern):
            spec.op(**arguments | change(arguments))


def test_raw_ops_refuse_tensors_that_are_too_small(spec):
    with RawCalls() as recorder:
        run(spec, spec.op, example(spec))
    for op, args in recorder.calls:
        if len(tensors_of(args)) > 1:
            with pytest.raises(RuntimeError):
                op(*map_tensors(lambda t: t.flatten()[:1], args))
