"""The pyramids and the decoder as a GPU runs them: their launches, their products and edits."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import mbaops
from mbaops.nn import ASPP, MASPP, MBAASPP
from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.decoder import Decoder
from mbaops.nn.global_pooling import CARAFEPooling
from mbaops.nn.pooling_transformer import PoolingTransformer
from mbaops.selection import force
from python_tests.cuda.launches import count
from python_tests.cuda.test_modules import CUDA_BACKENDS
from python_tests.emulator.library import emulated
from python_tests.nn.fused_paths import assert_second_gradients_agree
from python_tests.nn.test_aspp import assert_paths_agree, disturbed
from python_tests.nn.test_forms import Decoded
from python_tests.nn.test_user_edits import assert_all_paths_give, edited

NARROW = {"branch_channels": 8, "transformer_channels": 8, "pool_size": 9}
AGGREGATORS = ["conv", "mrb", "overlap_cnn", "omrb"]


@pytest.mark.parametrize("mode", ["frozen", "train"])
def test_other_sizes_take_no_more_launches(mode):
    module = MBAASPP(8, 8, **NARROW | {"pool_size": 13})
    own, *others = (
        len(count(module, torch.randn(2, 8, *size), mode)) for size in ((13, 13), (5, 4), (11, 38))
    )
    assert max(others) <= own


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("mode", ["frozen", "eval", "train"])
def test_no_pyramid_or_decoder_launches_more_than_stock(mode, dtype):
    modules = [ASPP(12, 8, branch_channels=8, aggregator=name) for name in AGGREGATORS]
    for module in [*modules, MASPP(12, 8, **NARROW), Decoded()]:
        for layout in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(2, 12, 4, 5).contiguous(memory_format=layout)
            ours, stock = (count(module, x, mode, dtype, stock) for stock in (False, True))
            assert len(ours) <= len(stock), (type(module).__name__, layout, ours, stock)


def flops(build, shape):
    """The operations of a training step's convolutions, and those of its matrix products."""
    with FakeTensorMode(), FlopCounterMode(display=False) as counter:
        build()(torch.empty(shape, requires_grad=True)).sum().backward()
    counts = {op.__name__: n for op, n in counter.get_flop_counts()["Global"].items()}
    return [sum(n for op, n in counts.items() if word in op) for word in ("convolution", "mm")]


@pytest.mark.parametrize(
    "build", [MBAASPP, *(partial(ASPP, aggregator=name) for name in AGGREGATORS)]
)
def test_in_float32_no_convolution_becomes_a_matrix_product(build):
    """By default cuDNN's convolutions use TF32, and cuBLAS' products run several times slower."""
    step = partial(flops, partial(build, 2048), (16, 2048, 33, 33))
    with mbaops.use_reference():
        convolutions, products = step()
    with emulated():
        assert step()[1] <= products + convolutions / 10_000


def test_under_autocast_the_decoder_concatenates_in_the_half_type(monkeypatch):
    def resize(x, size):  # as autocast makes it on a GPU
        return nn.functional.interpolate(x.float(), size)

    monkeypatch.setattr("mbaops.nn.decoder.resize", resize)
    decoder, seen = Decoder(4, 4, 4), []
    decoder.conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        decoder(torch.randn(2, 4, 6, 6).bfloat16(), torch.randn(2, 4, 3, 3).bfloat16())
    assert seen == [torch.bfloat16]


def test_a_hook_or_a_wrapper_on_any_layer_of_joined_branches_takes_effect():
    branches = ["carafe_avg", "carafe_conv", "ppt_max", "ppt_conv"]
    module = disturbed(MBAASPP(4, 4, [], branches=branches, **NARROW)).double().eval()
    x = torch.randn(2, 4, 5, 6, dtype=torch.float64)
    for name, layer in module.named_modules():
        if name.startswith(("branches.2", "branches.4")) and not isinstance(layer, nn.ModuleList):
            with mbaops.use_reference(), torch.no_grad():
                expected = edited(module, name, "hook")(x)
            with force(aspp="joined", pooling_transformer="fused"), torch.no_grad():
                for edit in ("hook", "wrap"):
                    torch.testing.assert_close(edited(module, name, edit)(x), expected, msg=name)


@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
def test_branches_that_a_user_made_unlike_each_other_still_compute(backend):
    module = MBAASPP(4, 4, [], **NARROW)
    module.branches[0] = CARAFEPooling(4, 8, "conv", 3)
    module.branches[1].upsample = CARAFEPack(8, 2, compressed_channels=5)
    module.branches[4] = PoolingTransformer(4, 8, "avg", 12, 3)
    module.branches[5].levels[1].position.padding_mode = "replicate"
    module.branches[6].embed_norm.eps = 0.5
    x = torch.randn(3, 4, 5, 6, device=backend)
    assert_paths_agree(module.to(backend), x)
    with mbaops.use_reference(), torch.no_grad():
        expected = copy.deepcopy(module).eval()(x.double())
    assert_all_paths_give(expected, module.eval(), x.double(), "unlike branches")


def test_second_gradients_of_joined_branches():
    module = disturbed(MBAASPP(4, 4, [2], **NARROW)).double().eval()
    with emulated(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_second_gradients_agree(module, torch.randn(2, 4, 3, 4))


def test_joined_branches_compile_as_one_graph():
    module, x = disturbed(MBAASPP(4, 4, [2], **NARROW)), torch.randn(3, 4, 12, 5).requires_grad_()
    with emulated():
        outs = [m(x) for m in (module, torch.compile(module, fullgraph=True, backend="aot_eager"))]
        grads = [torch.autograd.grad(out.square().sum(), x) for out in outs]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
