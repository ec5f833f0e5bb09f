"""The ESPNets' kernels at sizes and in types that the contract suite omits, and their launches."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import mbaops
from mbaops.nn import DBASPP, ESP
from mbaops.ops import esp_pyramid as pyramid
from mbaops.reference.activation import NONE
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.selection import explain
from python_tests.cuda.launches import count
from python_tests.cuda.test_modules import CUDA_BACKENDS, results
from python_tests.emulator.library import emulated
from python_tests.nn.test_dbaspp import Projected
from python_tests.ops.contract import CHANNELS_LAST, RawCalls, error, exact, prepare, run
from python_tests.ops.specs import esp_pyramid, narrow_conv

(CONV,) = narrow_conv.SPECS
# Rounding both operands to TF32 costs about 3e-4.
TF32_LIMIT = 1e-3
tf32 = partial(torch.backends.cudnn.flags, enabled=True, allow_tf32=True)


@pytest.mark.parametrize(
    ("dtype", "reverse"), [(torch.float32, False), (torch.float16, True)], ids=["tf32", "float16"]
)
@pytest.mark.parametrize(
    "layer",
    [
        {"shape": (2, 9, 10, 16), "outs": 70, "kernel": 1, "more": (33,)},
        {"shape": (1, 600, 3, 7), "outs": 33, "kernel": 1},  # the weights take several chunks
        {"shape": (2, 5, 9, 16), "outs": 4, "kernel": 3, "padding": 1, "more": (2,)},
        {"shape": (1, 85, 5, 7), "outs": 3, "kernel": 3, "stride": 2, "padding": 1},  # chunks
        {"shape": (2, 3, 34, 16), "outs": 9, "kernel": 3, "stride": 2, "padding": 1},
        {"shape": (2, 5, 9, 16), "outs": 18, "kernel": 2, "stride": 2, "transposed": True},
        {"shape": (1, 2, 4, 9), "outs": 3, "kernel": 3, "padding": 1, "size": (3, 4)},
    ],
    ids=lambda layer: "-".join(map(str, layer.values())),
)
def test_narrow_convolutions_on_a_card_so_small_that_blocks_take_many_steps(layer, dtype, reverse):
    given = prepare(CONV, narrow_conv.arguments(**layer, activation=NONE), dtype)
    given["weight"] = given["weight"].float()  # as under autocast
    expected = exact(CONV, given)
    with emulated(multiprocessors=1, architecture=120, reverse=reverse), tf32(), RawCalls() as used:
        found = run(CONV, CONV.op, given)
        with torch.no_grad():
            assert error(CONV.op(**given), expected["output"]) < TF32_LIMIT
    assert {"narrow_conv_mma_forward", "narrow_conv_mma_backward"} <= used.names
    for name in found:
        if name == "output" or name.startswith(("gradient of x", "gradient of weight[")):
            assert error(found[name], expected[name]) < TF32_LIMIT, name


#: A builder, the shape of an input, and the ops that must not be left to stock.
MODULES = {
    "residual": (lambda: ESP(21), (2, 21, 4, 8), "esp_block narrow_fan"),
    "wide": (lambda: ESP(7, 165, separable=True), (1, 7, 2, 3), "esp_block narrow_conv"),
    "halving": (lambda: ESP(7, 16, 2, separable=True), (2, 7, 9, 13), "esp_block narrow_conv"),
    "DBASPP": (lambda: DBASPP(8), (2, 8, 7, 9), "narrow_fan grid_layers join_grids"),
    "projected": (lambda: Projected(False), (2, 12, 8, 12), "narrow_fan grid_layers join_grids"),
}


@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", MODULES)
def test_modules_in_tf32_match_the_reference(backend, name):
    if backend == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs sm_80")
    build, shape, ops = MODULES[name]
    module, x = build().to(backend), torch.randn(shape, device=backend)
    for layer in module.modules():
        if isinstance(layer, nn.PReLU):  # at a sharp kink, single roundings would decide the error
            nn.init.uniform_(layer.weight, 0.99, 1.01)
    twin = copy.deepcopy(module).double()
    with mbaops.use_reference():
        expected = [*results(twin, x.double()), twin.eval()(x.double())]
    with tf32(), explain() as decisions:
        found = [*results(module, x), mbaops.freeze(module)(x)]
    for actual, wanted in zip(found, expected, strict=True):
        assert error(actual, wanted) < 2 * TF32_LIMIT
    assert set(ops.split()) <= {d.op for d in decisions if d.candidate != "stock"}


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["float32", "autocast"])
@pytest.mark.parametrize("nhwc", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("name", ["residual", "halving", "DBASPP"])
def test_modules_launch_less_than_stock_and_stay_on_tensor_cores(name, nhwc, dtype):
    build, shape, _ = MODULES[name]
    layout = CHANNELS_LAST if nhwc else torch.contiguous_format
    module, x = build().to(memory_format=layout), torch.randn(shape).to(memory_format=layout)
    for mode in ("frozen", "eval", "train"):
        ours = count(module, x, mode, dtype)
        assert len(ours) < len(count(module, x, mode, dtype, stock=True))
        assert not {"mm", "addmm", "bmm"} & set(ours)
        if name != "DBASPP" and mode != "train" and not nhwc:
            assert len(ours) == 2


@pytest.mark.parametrize(
    ("architecture", "dtype", "allow_tf32", "separable", "chosen"),
    [
        (75, torch.float16, True, False, "stock"),
        (75, torch.float32, True, True, "stock"),
        (75, torch.float32, True, False, "kernel"),
        (90, torch.float32, False, True, "stock"),
        (90, torch.float32, True, True, "kernel"),
        (90, torch.float16, False, True, "kernel"),
    ],
)
def test_a_wide_pyramid_needs_tensor_cores_to_beat_cudnn(
    architecture, dtype, allow_tf32, separable, chosen
):
    given = esp_pyramid.arguments((1, 25, 1, 1), separable)
    weights = [weight.float() for weight in given["weights"] + given["depthwise"]]
    x = torch.zeros(1, 25, 64, 128, dtype=dtype)
    with (
        emulated(architecture=architecture, edge_blocks=1),
        tf32(allow_tf32=allow_tf32),
        explain() as decisions,
    ):
        pyramid.run(x, weights, None, NO_EPILOGUE)
    assert decisions[0].candidate == chosen
