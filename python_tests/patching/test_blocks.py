"""Inverted residual blocks of every kind against their own layers in float64."""

import copy
import random

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from timm.layers import Conv2dSame
from torch import nn
from torchvision.ops import SqueezeExcitation

import mbaops
from mbaops import fusion, native
from mbaops.selection import explain, force
from python_tests.backends import BACKENDS
from python_tests.ops.contract import CHANNELS_LAST, RawCalls, error
from python_tests.patching.test_freezing import with_statistics

CPU_BACKENDS = [name for name in BACKENDS if name in native.instruction_sets()]
ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.PReLU]


def draw_block(rng):
    ins, outs = rng.choice([2, 16, 21, 150]), rng.choice([1, 24, 70])
    hidden, activation = rng.choice([ins, 7, 72, 200, 600]), rng.choice(ACTIVATIONS)
    layers = [nn.Conv2d(ins, hidden, 1), nn.BatchNorm2d(hidden), activation()] * (hidden != ins)
    kernel = rng.choices([3, 5], k=2)
    stride, dilation = zip(*rng.choices([(1, 1), (1, 1), (2, 1), (1, 3)], k=2), strict=True)
    padding = [k // 2 * d - rng.choice([0, 0, 1]) for k, d in zip(kernel, dilation, strict=True)]
    conv = rng.choice([nn.Conv2d, nn.Conv2d, Conv2dSame])
    layers += [conv(hidden, hidden, kernel, stride, padding, dilation, hidden), activation()]
    if rng.random() < 0.5:
        sigmoid = rng.choice([nn.Sigmoid, nn.Hardsigmoid])
        layers.append(SqueezeExcitation(hidden, rng.choice([1, 20]), nn.SiLU, sigmoid))
        layers[-1].fc2.weight.data *= 30
    sizes = [(1, 3, 3), (9, 3, 4), (3, 7, 8), (1, 29, 14), (2, 5, 135)]
    batch, height, width = rng.choice(sizes)
    block = nn.Sequential(*layers, nn.Conv2d(hidden, outs, 1), nn.BatchNorm2d(outs))
    return with_statistics(block).eval(), 3 * torch.randn(batch, ins, height, width)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("candidate", ["tiles", "tiles_paired"])
@torch.no_grad()
def test_any_block_runs_in_tiles(backend, candidate, threads):
    rng = random.Random(candidate)
    for _ in range(40):
        block, x = draw_block(rng)
        expected = copy.deepcopy(block).double()(x.double())
        residual = torch.randn(expected.shape) if rng.random() < 0.5 else None
        layers = [mbaops.freeze(block) if rng.random() < 0.3 else block, fusion.Add(residual)]
        x = x.contiguous(memory_format=rng.choice([CHANNELS_LAST, torch.contiguous_format]))
        threads(rng.choice([1, 2, 6]))  # the tiles follow the number of threads
        with force(inverted_residual=candidate), explain() as decisions:
            found = fusion.run(layers, x)
        threads(1)
        assert (candidate, "forced") in {(d.candidate, d.reason) for d in decisions}
        assert error(found, expected if residual is None else expected + residual) < 1e-5, block


def smp_block(index, **options):
    return smp.encoders.get_encoder("efficientnet-b0", **options)._blocks[index]


def timm_block(name, stage, index):
    return timm.create_model(name, drop_path_rate=0.1).blocks[stage][index]


BLOCKS = {
    "smp without expansion": lambda: smp_block(0),
    "smp with a stride": lambda: smp_block(3),
    "smp with a shortcut": lambda: smp_block(4),
    "smp with a dilation": lambda: smp_block(6, output_stride=8),
    "timm with same padding": lambda: timm_block("tf_mobilenetv3_small_075", 2, 0),
    "timm with stochastic depth": lambda: timm_block("mobilenetv3_small_050", 2, 1),
    "torchvision": lambda: torchvision.models.efficientnet.MBConv(
        torchvision.models.efficientnet.MBConvConfig(6, 5, 1, 8, 8, 1), 0.2, nn.BatchNorm2d
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_librarys_block_is_one_kernel_unless_it_is_hooked(name):
    stock = with_statistics(BLOCKS[name]()).eval()
    patched = copy.deepcopy(stock)
    assert mbaops.patch(patched).replaced[""] == "inverted residual block"
    channels = next(m for m in stock.modules() if isinstance(m, nn.Conv2d)).in_channels
    x = torch.randn(2, channels, 10, 9).contiguous(memory_format=CHANNELS_LAST)
    with torch.no_grad():
        with torch.profiler.profile() as profile:
            found = patched(x)
        assert [e.name for e in profile.events() if e.cpu_parent is None] == ["mbaops::mrb_forward"]
        assert error(found, stock(x)) < 1e-5
        for layers in zip(stock.modules(), patched.modules(), strict=True):
            hooks = [layer.register_forward_hook(lambda _, __, out: out + 1) for layer in layers]
            assert error(patched(x), stock(x)) < 1e-5
            for hook in hooks:
                hook.remove()


def test_a_block_with_a_gate_compiles_whole():
    stock = with_statistics(smp_block(3)).eval()
    compiled = torch.compile(mbaops.freeze(stock), fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 24, 10, 9)
    with torch.no_grad():
        assert error(compiled(x), stock(x)) < 1e-5


@pytest.mark.parametrize("stride", [1, 2])
def test_a_stem_is_one_product(stride):
    stock = Conv2dSame(3, 24, 3, stride)
    x = torch.randn(2, 3, 8, 110).contiguous(memory_format=CHANNELS_LAST)
    with RawCalls() as recorder:
        assert error(mbaops.freeze(stock)(x), stock(x).detach()) < 1e-5
    assert "conv_unfolded" in recorder.names
