import os

import pytest
import torch
import torch.nn.functional as F

from mbaops import native, reference
from mbaops.benchmarks.timing import peak_bytes
from mbaops.ops import depthwise, depthwise_conv2d
from mbaops.reference import activation
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.geometry import POINTWISE
from mbaops.selection import explain, force
from python_tests.ops.contract import CHANNELS_LAST, check, error, prepare, run
from python_tests.ops.specs.depthwise import SPECS, arguments

SPEC = SPECS[0]
layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=str)

#: The NCHW variant that a case is meant for, and the case.
LARGE = {
    "bands": ("nchw", (1, 3, 300, 257), 3, 1, 2, 2),
    "strided bands": ("nchw", (2, 18, 201, 190), 5, 2, 2, 1),
    "rows": ("nchw", (1, 2, 70_000, 2), 3, 1, 1, 1),
    "images": ("nchw", (70_000, 2, 2, 2), 3, 1, 1, 1),
    "window": ("nchw", (1, 4, 40, 40), 31, 1, 15, 1),
    "transposed bands": ("transposed", (2, 70, 130, 40), 3, 3, 4, 2),
    "a partial block of channels": ("transposed", (5, 41, 9, 11), 5, 1, 2, 1),
    "a long window": ("transposed", (2, 32, 20, 45), (3, 17), (1, 2), (1, 9), (1, 3)),
    "masked planes": ("masked", (2, 16, 23, 25), 3, 1, 1, 1),
    "masked and dilated": ("masked", (1, 33, 45, 13), 3, 1, (30, 2), (30, 2)),
    "masked columns": ("masked", (1, 32, 600, 1), 3, 1, (1, 5), (1, 5)),
}


@layouts
@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("backend", native.instruction_sets(), indirect=True)
def test_large_cases_on_two_threads(backend, two_threads, layout, case):
    variant, *given = LARGE[case]
    variant = "nhwc" if layout == CHANNELS_LAST else variant
    if f"depthwise_{variant}_forward" not in native.backends["cpu"].kernels:
        pytest.skip(f"this instruction set has no {variant} kernel")
    with force(depthwise=variant, depthwise_backward=variant), explain() as decisions:
        check(SPEC, arguments(*given), torch.float32, "cpu", layout)
    assert [decision.candidate for decision in decisions] == [variant, variant]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_inference_on_a_wide_map_keeps_its_layout_and_values(dtype):
    x = torch.randn(4, 256, 33, 35).to(dtype, memory_format=CHANNELS_LAST)
    weight = torch.randn(256, 1, 3, 3).to(dtype)
    out = depthwise_conv2d(x, weight, None, 2, 1)
    assert out.is_contiguous(memory_format=CHANNELS_LAST)
    in_training = depthwise_conv2d(x, weight.requires_grad_(), None, 2, 1)
    torch.testing.assert_close(out, in_training)


@layouts
def test_more_than_65535_channels(two_threads, layout):
    # float64 convolves one group at a time, so here the reference runs in float32.
    given = arguments((1, 70_000, 2, 2), padding=1)
    actual, expected = (
        run(SPEC, function, prepare(SPEC, given, torch.float32, "cpu", layout))
        for function in (SPEC.op, SPEC.reference)
    )
    torch.testing.assert_close(actual, expected)


@layouts
def test_results_do_not_depend_on_the_thread_count(two_threads, layout):
    given = arguments(*LARGE["strided bands"][1:])
    on_two = run(SPEC, SPEC.op, prepare(SPEC, given, torch.float32, "cpu", layout))
    torch.set_num_threads(1)
    on_one = run(SPEC, SPEC.op, prepare(SPEC, given, torch.float32, "cpu", layout))
    torch.testing.assert_close(on_one, on_two, rtol=0, atol=0)


@layouts
@pytest.mark.parametrize(
    "geometry", [(3, 1, 1, 1), (3, 1, 4, 4), (3, 2, 1, 1), (5, 2, 2, 1)], ids=str
)
def test_maps_larger_than_the_cache_equal_their_parts(two_threads, layout, geometry):
    x = torch.rand(4, 64, 160, 160).to(memory_format=layout).requires_grad_()
    weight = torch.randn(64, 1, geometry[0], geometry[0], requires_grad=True)

    def results(x):
        out = depthwise_conv2d(x, weight, None, *geometry[1:])
        return out.detach(), *torch.autograd.grad(out, (x, weight), out)

    out, grad_x, grad_weight = results(x)
    outs, grads_x, grads_weight = zip(*map(results, x.split(1)), strict=True)
    assert error(out, torch.cat(outs)) < 1e-6
    assert error(grad_x, torch.cat(grads_x)) < 1e-6
    assert error(grad_weight, sum(grads_weight)) < 1e-5


@layouts
@pytest.mark.parametrize("rate", [1, 7])
def test_an_infinite_corner_reaches_only_its_own_taps(layout, rate):
    x, grad = (torch.randn(2, 16, 12, 13).to(memory_format=layout) for _ in range(2))
    x[0, 3, 0, 0] = x[1, 5, -1, -1] = grad[0, 9, -1, -1] = torch.inf
    leaves = x.requires_grad_(), torch.randn(16, 1, 3, 3, requires_grad=True)

    def finite_results(convolve):
        out = convolve(*leaves, None, 1, rate, rate)
        grad_x, grad_weight = torch.autograd.grad(out, leaves, grad)
        # Whether channel 9's infinite gradient meets the padding's zeros is left open.
        return [t.isfinite() for t in (out, grad_x, grad_weight[:9], grad_weight[10:])]

    expected = finite_results(reference.depthwise_conv2d)
    assert all(map(torch.equal, finite_results(depthwise_conv2d), expected))


@layouts
def test_a_huge_dilation_leaves_the_centre_tap(backend, layout):
    x, weight = torch.randn(2, 5, 4, 6).to(backend, memory_format=layout), torch.randn(5, 1, 3, 3)
    weight = weight.to(backend).requires_grad_()
    out = depthwise_conv2d(x, weight, padding=10**9, dilation=10**9)
    torch.testing.assert_close(out, x * weight[:, :, 1:2, 1])
    out.sum().backward()
    torch.testing.assert_close(weight.grad.sum((1, 2, 3)), x.sum((0, 2, 3)))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_named_padding_and_unbatched_input(padding):
    x, weight = torch.randn(3, 9, 10), torch.randn(3, 1, 4, 3)
    expected = F.conv2d(x, weight, None, 1, padding, (1, 2), 3)
    torch.testing.assert_close(depthwise_conv2d(x, weight, None, 1, padding, (1, 2)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("backend", native.instruction_sets(), indirect=True)
def test_silu_over_the_whole_range(backend, dtype):
    largest = torch.finfo(dtype).max
    x = torch.cat([torch.linspace(-800, 800, 4001), torch.tensor([-1, 1])]).to(dtype)
    x[-2:] *= largest
    x = x.view(1, 1, 1, -1).to(backend)
    out = depthwise.run(x, x.new_ones(1, 1, 1, 1), POINTWISE, Epilogue(activation=activation.SILU))
    limits = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 1e4 / largest}
    torch.testing.assert_close(out, F.silu(x), **limits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_convert_exactly(backend, dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, 256, 256)
    for factor in (1.0, 0.375, 3.0):
        weight = torch.full((1, 1, 1, 1), factor, dtype=dtype)
        with force(depthwise="plain"):  # a GPU would leave a 1x1 window to cuDNN
            out = depthwise_conv2d(every_value.to(backend), weight.to(backend)).cpu()
        expected = (every_value.float() * factor).to(dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@layouts
def test_holds_no_large_temporary(layout):
    x = torch.randn(2, 64, 65, 65).to(memory_format=layout).requires_grad_()
    weight, grad = torch.randn(64, 1, 3, 3, requires_grad=True), torch.randn_like(x)
    held = peak_bytes(lambda: depthwise_conv2d(x, weight, None, 1, 12, 12).backward(grad))
    assert 0 <= held - 2 * x.nbytes < x.nbytes / 4


@pytest.mark.skipif(not os.environ.get("MBAOPS_TEST_HUGE"), reason="needs 9 GB: MBAOPS_TEST_HUGE=1")
@layouts
def test_more_than_two_to_the_31_elements(two_threads, layout):
    x = torch.empty(1, 33, 8192, 8192, dtype=torch.bfloat16, memory_format=layout).zero_()
    x[..., -8:, -8:].normal_()
    weight = torch.randn(33, 1, 3, 3, dtype=torch.bfloat16)
    corner = depthwise_conv2d(x, weight, padding=1)[..., -8:, -8:]
    assert torch.equal(corner, depthwise_conv2d(x[..., -8:, -8:], weight, padding=1))
