"""Modules and models with the CUDA library's set of kernels, which is smaller than the CPU's."""

import copy
from importlib import import_module

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import mbaops
from mbaops import native
from mbaops.models import create_model
from python_tests.backends import BACKENDS
from python_tests.emulator.library import emulated
from python_tests.ops.contract import CHANNELS_LAST, error, upstream


def inverted_residual():
    block = nn.Sequential(
        *(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU6()),
        *(nn.Conv2d(32, 32, 3, 1, 2, 2, groups=32), nn.BatchNorm2d(32), nn.Hardswish()),
        nn.Conv2d(32, 16, 1),
    )
    mbaops.patch(block)
    return block


#: A builder and the shape of an input.
MODULES = {
    "MRB": (lambda: mbaops.nn.MRB(8), (2, 8, 5, 7)),
    "OMRB": (lambda: mbaops.nn.OMRB(12, 8, dropout=0), (2, 12, 5, 7)),
    "ASPP": (lambda: mbaops.nn.ASPP(8, 8, branch_channels=8, caps=True), (4, 8, 7, 9)),
    "MBAASPP": (
        lambda: mbaops.nn.MBAASPP(8, 8, branch_channels=8, pool_size=3, transformer_channels=16),
        (4, 8, 6, 11),
    ),
    "CARAFEPack": (lambda: mbaops.nn.CARAFEPack(8, 2), (2, 8, 5, 7)),
    "ESP": (lambda: mbaops.nn.ESP(7, 16, stride=2), (2, 7, 9, 12)),
    "DBASPP": (lambda: mbaops.nn.DBASPP(8), (2, 8, 7, 9)),
    "MPFA": (lambda: mbaops.nn.MPFA(8, 32), (2, 8, 9, 17)),
    "patched": (inverted_residual, (2, 8, 5, 7)),
    "espnet": (lambda: create_model("espnet", 5, p=1, q=1), (2, 3, 17, 24)),
    "espnet_dbaspp": (lambda: create_model("espnet_dbaspp", 5, p=1, q=1), (2, 3, 17, 24)),
}
#: Too wide for the emulator to be quick.
NETWORKS = {
    "deeplabv3plus_mba": lambda: create_model("deeplabv3plus_mba", 5, backbone="resnet10t"),
    "mpfanet": lambda: create_model("mpfanet", 5, backbone="resnet10t", width=128),
    "googlenet": lambda: create_model("googlenet", 5),
}
CUDA_BACKENDS = [name for name in BACKENDS if name in ("emulator_forward", "gpu")]


def results(module, x):
    """The output, the input's gradient, and all parameters' gradients and buffers joined."""
    out = module(x := x.detach().requires_grad_())
    grad_x, *grads = torch.autograd.grad(out, [x, *module.parameters()], upstream(out))
    buffers = [buffer.to(x.dtype) for buffer in module.buffers()]
    joined = [torch.cat([t.flatten() for t in tensors]) for tensors in (grads, buffers) if tensors]
    return [out.detach(), grad_x, *joined]


@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", MODULES)
def test_training_and_frozen_inference_match_the_reference(backend, name):
    build, shape = MODULES[name]
    module, x = build().to(backend, torch.float64), torch.randn(shape).to(backend, torch.float64)
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    twin = copy.deepcopy(module)
    with mbaops.use_reference():
        expected = results(twin, x)
        with torch.no_grad():
            predicted = twin.eval()(x)
    for actual, wanted in zip(results(module, x), expected, strict=True):
        assert error(actual, wanted) < 1e-9

    frozen, x = mbaops.freeze(module).float(), x.float().contiguous(memory_format=CHANNELS_LAST)
    with torch.no_grad():
        assert error(frozen(x), predicted) < 1e-4
        with torch.autocast(backend, torch.float16):
            assert error(frozen(x), predicted) < 1e-2


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA torch")
@pytest.mark.parametrize("mode", ["autocast", "frozen under autocast", "frozen in bfloat16"])
@pytest.mark.parametrize("name", [*MODULES, *NETWORKS])
def test_every_tensor_follows_a_cuda_input(monkeypatch, name, mode):
    """Fake tensors take the branches for a GPU, and its autocast rules, which are not the CPU's."""
    with emulated():
        monkeypatch.setitem(native.kernels, "cuda", native.backends["cpu"].kernels)
    monkeypatch.setattr(native, "cuda_off_reason", "")
    monkeypatch.setattr(import_module("mbaops.ops.mrb"), "has_half_products", lambda index: True)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    build, shape = MODULES.get(name) or (NETWORKS[name], (2, 3, 33, 33))
    dtype = torch.bfloat16 if "bfloat16" in mode else torch.float32
    module = (mbaops.freeze(build()) if "frozen" in mode else build()).to(dtype)
    with FakeTensorMode(), torch.no_grad():
        state = {
            key: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            for key, tensor in [*module.named_parameters(), *module.named_buffers()]
        }
        x = torch.empty(shape, dtype=dtype, device="cuda")
        with torch.autocast("cuda", torch.float16, enabled="autocast" in mode):
            out = torch.func.functional_call(module, state, x)
    assert out.is_cuda
    assert out.shape[0] == shape[0]
