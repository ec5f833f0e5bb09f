"""What every op promises to the rest of PyTorch. None of it depends on the instruction set."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mbaops
from python_tests.backends import use_backend
from python_tests.ops.contract import (
    CHANNELS_LAST,
    RawCalls,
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


@pytest.fixture(autouse=True)
def _emulator_for_ops_that_only_cuda_has(spec, request):
    has_kernel = spec.has_kernel("cpu") or request.node.get_closest_marker("gpu")
    with nullcontext() if has_kernel else use_backend("emulator_forward"):
        yield


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """The GPU comes without TF32, which could not meet the limits of float32."""
    with use_backend("gpu") if request.param == "cuda" else nullcontext():
        yield request.param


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
    spec.require_kernel(device)
    torch.compiler.reset()
    compiled = torch.compile(lambda **arguments: spec.op(**arguments), fullgraph=True)
    arguments = example(spec, device, CHANNELS_LAST)
    expected = exact(spec, arguments)
    assert_accurate(run(spec, compiled, arguments), expected, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_autocast_takes_half_features_with_float_operands(spec, device, dtype):
    spec.require_kernel(device)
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


def test_flop_counter_sees_the_kernel_as_it_sees_stock(spec):
    counts = []
    for function in (spec.op, spec.reference):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            function(**example(spec))
        counts.append(counter.get_total_flops())
    if not counts[1]:
        pytest.skip("the counter sees no convolution or product in the reference")
    assert counts[0] == counts[1]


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
    if not spec.errors:
        pytest.skip("only our own layers call this op, and its binding checks the operands")
    first = next(iter(example(spec)))

    def spoil_first(change):
        return lambda arguments: {first: map_tensors(change, arguments[first])}

    for change, pattern in [
        (spoil_first(lambda t: t.sum()), f"{first}.* must have shape"),
        (spoil_first(lambda t: t.long()), f"{first}.* must have dtype"),
        (spoil_first(lambda t: t.tolist()), f"{first}.* must be a tensor"),
        *spec.errors,
    ]:
        arguments = example(spec)
        with pytest.raises((TypeError, ValueError), match=pattern):
            spec.op(**arguments | change(arguments))


def test_raw_ops_refuse_tensors_of_another_shape_or_dtype(spec):
    with RawCalls() as recorder:
        run(spec, spec.op, example(spec))
    assert recorder.calls
    for op, args in recorder.calls:
        for spoil in (lambda t: t.flatten()[:1], lambda t: t.to(torch.int8)):
            with pytest.raises(RuntimeError):
                op(*map_tensors(spoil, args))


def test_outputs_are_ordinary_tensors(spec):
    for mode in (torch.no_grad, torch.enable_grad):
        arguments = example(spec, layout=CHANNELS_LAST)
        next(iter(differentiable(spec, arguments).values())).requires_grad_()
        with mode():
            out, stock = spec.op(**arguments), spec.reference(**arguments)
        assert out._base is None or stock._base is not None
        assert out.untyped_storage().resizable()


def test_batched_gradients(spec):
    def gradients(function):
        torch.manual_seed(0)
        arguments = example(spec, layout=CHANNELS_LAST)
        leaves = [t.requires_grad_() for t in differentiable(spec, arguments).values()]
        out = function(**arguments)
        if not out.is_floating_point():
            pytest.skip("the output is discrete")
        grads = torch.stack([upstream(out), -2 * upstream(out)])
        return torch.autograd.grad(out, leaves, grads, is_grads_batched=True)

    for found, expected in zip(gradients(spec.op), gradients(spec.reference), strict=True):
        assert error(found, expected) < 1e-4


def test_compiled_code_makes_the_same_choices(spec):
    for dynamic in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(spec.op, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        for make in spec.examples[0], spec.examples[-1]:
            kernels = []
            for function in (spec.op, compiled, compiled):
                arguments = prepare(spec, make(), torch.float32, "cpu", CHANNELS_LAST)
                expected = exact(spec, arguments)
                with torch.profiler.profile(
                    activities=[torch.profiler.ProfilerActivity.CPU]
                ) as profile:
                    assert_accurate(run(spec, function, arguments), expected, torch.float32)
                names = {
                    event.name for event in profile.events() if event.name.startswith("mbaops::")
                }
                # A compiled graph has no op with side effects, and finds batch statistics itself.
                names -= {"mbaops::norm_act_statistics"}
                names = {name.replace("_tracking", "_forward") for name in names}
                kernels.append({name for name in names if "::choose_" not in name})
            assert kernels[0] and kernels[2] == kernels[0]
