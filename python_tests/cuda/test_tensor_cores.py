"""The fused MRB and the ESP pyramid at widths, tiles and types that the contract suite omits."""

import pytest
import torch

import mbaops
from mbaops.benchmarks.tiles import chosen_tile
from mbaops.ops.tf32 import convolutions_use_tf32
from mbaops.selection import explain, force
from python_tests.backends import BACKENDS
from python_tests.cuda.launches import count
from python_tests.emulator.library import emulated, load
from python_tests.ops.contract import (
    CHANNELS_LAST,
    RawCalls,
    check,
    error,
    exact,
    map_tensors,
    prepare,
    run,
)
from python_tests.ops.specs import esp_pyramid, mrb, omrb
from python_tests.ops.test_contract import unaligned

NCHW = torch.contiguous_format
MRB, OMRB, PYRAMID = mrb.SPECS[0], omrb.SPECS[1], esp_pyramid.SPECS[0]
CUDA_BACKENDS = [name for name in BACKENDS if name.startswith(("emulator", "gpu"))]
cuda_backends = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)


def require_tensor_cores(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the fused MRB needs sm_80")


def check_fused(spec, name, arguments, dtype, device, layout=CHANNELS_LAST, view=lambda t: t):
    """Holds a candidate's output to stock's accuracy, or in float32 to that of TF32."""
    require_tensor_cores(device)
    given, op = prepare(spec, arguments, dtype, device, layout), "mrb" if spec is MRB else "omrb"
    with force(**{op: name}), explain() as decisions, tf32():
        out = spec.op(**map_tensors(view, given))
    assert (op, name) in {(d.op, d.candidate) for d in decisions}
    assert out.is_contiguous(memory_format=layout)
    expected = spec.reference(**prepare(spec, given, torch.float64))
    if dtype == torch.float32:
        assert 5e-5 < error(out, expected) < 6e-4
    else:
        stock = spec.reference(**prepare(spec, given, dtype))
        assert error(out, expected) <= 1.1 * error(stock, expected)


def tf32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=True)


@cuda_backends
@pytest.mark.parametrize(
    ("name", "shape", "hidden", "out", "bias", "dtype", "layout"),
    [
        ("tensor_cores", (1, 64, 12, 32), 64, 64, True, torch.bfloat16, CHANNELS_LAST),
        ("tensor_cores", (2, 128, 10, 16), 72, 128, True, torch.float16, NCHW),
        ("tensor_cores", (1, 256, 8, 20), 104, 256, True, torch.bfloat16, CHANNELS_LAST),
        ("tensor_cores", (1, 72, 90, 1), 40, 16, False, torch.bfloat16, CHANNELS_LAST),
        ("tensor_cores", (1, 21, 3, 35), 45, 199, True, torch.float16, CHANNELS_LAST),
        ("expand_then_fused", (2, 300, 8, 10), 168, 256, True, torch.bfloat16, CHANNELS_LAST),
        ("expand_then_fused", (1, 9, 9, 11), 45, 131, False, torch.float16, NCHW),
        ("expand_then_fused", (1, 16, 3, 35), 100, 256, True, torch.float32, NCHW),
        ("expand_then_fused", (1, 16, 4, 5), 275, 140, True, torch.float32, CHANNELS_LAST),
    ],
)
def test_fused_mrb(backend, name, shape, hidden, out, bias, dtype, layout):
    arguments = mrb.arguments(shape, hidden, out, bias, residual=bias)
    check_fused(MRB, name, arguments, dtype, backend, layout)


@cuda_backends
@pytest.mark.parametrize(
    ("width", "dtype", "layout"),
    [(256, torch.bfloat16, NCHW), (70, torch.float16, CHANNELS_LAST), (8, torch.bfloat16, NCHW)],
)
def test_fused_mrb_with_the_norms_of_an_omrb(backend, width, dtype, layout):
    arguments = omrb.arguments((1, 12, 5, 7), width, False)
    check_fused(OMRB, "tensor_cores", arguments, dtype, backend, layout)


@pytest.mark.parametrize("name", ["tensor_cores", "expand_then_fused"])
def test_blocks_share_tiles_of_unaligned_views_in_little_shared_memory(name):
    arguments = mrb.arguments((2, 24, 3, 5), 264, 40, residual=True)
    with emulated(architecture=120, multiprocessors=8) as counters:
        with chosen_tile(load(), "mrb.chunks", 2):
            check_fused(MRB, name, arguments, torch.bfloat16, "cpu", view=unaligned)
        assert counters.launches == 2


@cuda_backends
@pytest.mark.parametrize("layout", [NCHW, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_training_through_the_fused_projection(backend, layout):
    require_tensor_cores(backend)
    arguments = omrb.arguments((2, 12, 4, 5), 16, True)
    # Without kinks, TF32's rounding is all that differs.
    arguments["w_expand"] /= 8
    arguments["b_expand"] /= 8
    arguments["b_depthwise"] /= 8
    arguments["bn_bias"] += 8
    given = prepare(OMRB, arguments, torch.float32, backend, layout)
    expected = exact(OMRB, given)
    with force(mrb="expand_then_fused"), tf32(), RawCalls() as recorder:
        for name, value in run(OMRB, OMRB.op, given).items():
            assert error(value, expected[name]) < 2e-3, name
    assert "mrb_mma_forward" in recorder.names


@pytest.mark.parametrize(
    ("channels", "out", "dtype", "training", "architecture", "expected"),
    [
        (256, 256, torch.float16, False, 80, "tensor_cores"),
        (256, 256, torch.float16, False, 75, "matmul"),
        (256, 256, torch.float16, True, 90, "expand_then_fused"),
        (512, 256, torch.bfloat16, False, 90, "expand_then_fused"),
        (256, 256, torch.float32, False, 90, "expand_then_fused"),
        (16, 264, torch.float16, False, 90, "matmul"),
        (16, 16, torch.float32, True, 90, "conv"),
    ],
)
def test_the_default_form_of_an_mrb(channels, out, dtype, training, architecture, expected):
    given = prepare(MRB, mrb.arguments((1, channels, 2, 2), 16, out), dtype)
    given["x"].requires_grad_(training)
    with emulated(architecture=architecture), tf32(), explain() as decisions:
        MRB.op(**given)
    assert [d.candidate for d in decisions if d.op == "mrb"] == [expected]


@pytest.mark.parametrize("layout", [NCHW, CHANNELS_LAST], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("mode", "weights", "autocast", "most"),
    [
        ("eval", torch.float16, None, 3),
        ("frozen", torch.float32, torch.float16, 3),
        ("frozen", torch.float32, None, 5),
        ("train", torch.float32, None, 21),
        ("train", torch.float32, torch.float16, 21),
    ],
)
def test_omrb_launches_where_blocks_share_a_tile(mode, weights, autocast, most, layout):
    """The batch's statistics take one launch on this small map, and two on a large one."""
    x = torch.randn(1, 16, 2, 3, dtype=weights).contiguous(memory_format=layout)
    block = mbaops.nn.OMRB(16, 136, expansion=4 if weights.itemsize == 2 or autocast else 2)
    names = count(block.to(weights), x, mode, autocast)
    assert len(names) <= most and names.count("mbaops.mrb_mma_forward") == 2, names


class Refining(mbaops.nn.MRB):
    forward = mbaops.nn.MRB.refine


@pytest.mark.parametrize("mode", ["frozen", "train"])
def test_float32_products_stay_with_cudnn(mode):
    """cuBLAS would not use TF32."""
    for block in mbaops.nn.MRB(8), mbaops.nn.OMRB(8), Refining(8, 8):
        names = count(block, torch.randn(2, 8, 3, 4), mode)
        assert "convolution" in names and not {"mm", "addmm", "bmm"} & set(names)


@cuda_backends
@pytest.mark.parametrize(
    ("shape", "separable", "extra", "dtype"),
    [
        ((2, 16, 4, 18), False, 1, torch.bfloat16),  # planes of whole packs
        ((2, 32, 2, 18), True, 3, torch.float16),  # of half packs; two tiles in the first arm alone
        ((1, 35, 3, 7), False, -20, torch.bfloat16),
        ((1, 35, 2, 6), True, 0, torch.float32),
    ],
)
def test_pyramid_tiles(backend, shape, separable, extra, dtype):
    check(PYRAMID, esp_pyramid.arguments(shape, separable, extra), dtype, backend)


@cuda_backends
@pytest.mark.parametrize(("channels", "separable"), [(12, True), (25, False)])
def test_pyramid_uses_tf32_only_when_allowed(backend, channels, separable):
    if backend == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs sm_80")
    arguments = esp_pyramid.arguments((2, channels, 3, 18), separable, 3, residual=False)
    for allowed, (low, high) in {True: (5e-5, 6e-4), False: (0, 2e-6)}.items():
        given = prepare(PYRAMID, arguments, torch.float32, backend)
        expected = exact(PYRAMID, given)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            for name, value in run(PYRAMID, PYRAMID.op, given).items():
                assert low < error(value, expected[name]) < high, name


def test_the_tf32_switch_follows_the_newer_setting_too():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        for precision in ("ieee", "tf32"):
            torch.backends.cudnn.conv.fp32_precision = precision
            assert convolutions_use_tf32() == (precision == "tf32")


def test_torch_compile_reads_the_tf32_switch_without_a_graph_break():
    @torch.compile(fullgraph=True, backend="eager")
    def add_switch(x):
        return x + convolutions_use_tf32()

    assert add_switch(torch.zeros(())) == convolutions_use_tf32()
