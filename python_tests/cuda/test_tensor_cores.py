"""The fused MRB and the ESP pyramid at widths, tiles and types that the contract suite omits."""

import pytest
import torch

from mbaops.benchmarks.tiles import chosen_tile
from mbaops.ops.esp_pyramid import convolutions_use_tf32
from mbaops.selection import explain, force
from python_tests.backends import BACKENDS
from python_tests.emulator.library import emulated, load
from python_tests.ops.contract import CHANNELS_LAST, check, error, exact, map_tensors, prepare, run
from python_tests.ops.specs import esp_pyramid, mrb
from python_tests.ops.test_contract import unaligned

MRB, PYRAMID = mrb.SPECS[0], esp_pyramid.SPECS[0]
CUDA_BACKENDS = [name for name in BACKENDS if name.startswith(("emulator", "gpu"))]
cuda_backends = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)


def check_fused_mrb(arguments, dtype, device, view=lambda tensor: tensor):
    given = prepare(MRB, arguments, dtype, device, CHANNELS_LAST)
    with force(mrb="fused"), explain() as decisions:
        out = MRB.op(**map_tensors(view, given))
    assert ("mrb", "fused") in {(d.op, d.candidate) for d in decisions}
    expected = MRB.reference(**prepare(MRB, given, torch.float64))
    assert error(out, expected) <= 1.1 * error(MRB.reference(**given), expected)


@cuda_backends
@pytest.mark.parametrize(
    ("shape", "hidden", "out", "bias", "dtype"),
    [
        ((1, 64, 24, 32), 64, 64, True, torch.bfloat16),  # the largest tiles
        ((2, 128, 13, 17), 72, 128, True, torch.float16),
        ((1, 72, 90, 1), 40, 16, False, torch.bfloat16),
        ((1, 21, 3, 35), 45, 99, True, torch.float16),
    ],
)
def test_fused_mrb(backend, shape, hidden, out, bias, dtype):
    if backend == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the fused MRB needs sm_80")
    check_fused_mrb(mrb.arguments(shape, hidden, out, bias, residual=bias), dtype, backend)


def test_fused_mrb_on_unaligned_views_in_small_tiles_and_little_shared_memory():
    with emulated(architecture=120), chosen_tile(load(), "mrb.rows", 6):
        arguments = mrb.arguments((1, 128, 14, 16), 40, 8, residual=True)
        check_fused_mrb(arguments, torch.bfloat16, "cpu", unaligned)


@pytest.mark.parametrize(("channels", "hidden", "fused"), [(16, 64, 1), (136, 64, 0), (16, 512, 0)])
def test_mrb_leaves_wide_products_to_blas(channels, hidden, fused):
    given = prepare(MRB, mrb.arguments((1, channels, 4, 4), hidden, 16), torch.bfloat16)
    with emulated(), torch.profiler.profile() as profile:
        MRB.op(**given)
    assert sum(event.name == "mbaops::mrb_forward" for event in profile.events()) == fused


def test_a_gpu_without_half_products_runs_the_mrb_in_parts():
    given = prepare(MRB, mrb.arguments((1, 16, 4, 4), 64, 16), torch.float16)
    with emulated(architecture=75), explain() as decisions:
        MRB.op(**given)
    assert ("mrb", "matmul") in {(d.op, d.candidate) for d in decisions}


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
