"""Modules and models with the CUDA library's set of kernels, which is smaller than the CPU's."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import mbaops
from mbaops import native
from mbaops.models import create_model
from mbaops.selection import explain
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


@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", ["espnet_dbaspp", "deeplabv3plus_mba"])
def test_a_network_trains_and_predicts_as_the_reference_does(backend, name):
    model = (MODULES[name][0] if name in MODULES else NETWORKS[name])().to(backend)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    images = torch.randn(4, 3, 33, 40, device=backend).contiguous(memory_format=CHANNELS_LAST)
    labels = torch.randint(5, (4, 33, 40), device=backend)

    def train_and_predict(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), []
        for _ in range(3):
            optimiser.zero_grad()
            losses.append(mbaops.ops.upsample_cross_entropy(model.logits(images), labels))
            losses[-1].backward()
            optimiser.step()
        with torch.no_grad():
            logits = mbaops.freeze(model).logits(images[:1])
        return torch.stack(losses).detach(), logits, mbaops.ops.upsample_argmax(logits, (33, 40))

    with mbaops.use_reference():
        expected_losses, expected_logits, expected_mask = train_and_predict(copy.deepcopy(model))
    with explain() as decisions:
        losses, logits, mask = train_and_predict(model)
    assert losses[-1] < losses[0]
    assert error(losses, expected_losses) < 1e-4
    assert error(logits, expected_logits) < 1e-3
    assert (mask != expected_mask).float().mean() < 0.005
    own = {
        "espnet_dbaspp": {"depthwise", "esp_pyramid", "pyramid_max_pool"},
        "deeplabv3plus_mba": {"carafe", "global_pools", "pooled_levels", "omrb_paths", "mrb"},
    }
    for op in {"norm_act", "upsample_cross_entropy", "upsample_argmax", *own[name]}:
        assert any(d.op == op and d.candidate != "stock" for d in decisions), op
    assert all(decision.problem.cuda for decision in decisions if decision.problem)


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA torch")
@pytest.mark.parametrize(
    "mode", ["float32", "autocast", "frozen under autocast", "frozen in bfloat16"]
)
@pytest.mark.parametrize("name", [*MODULES, *NETWORKS])
def test_the_emulator_takes_the_branches_of_a_cuda_tensor(monkeypatch, name, mode):
    """Fake CUDA tensors are a GPU's in all but their memory, and follow its autocast rules."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    build, shape = MODULES.get(name) or (NETWORKS[name], (2, 3, 33, 33))
    dtype = torch.bfloat16 if "bfloat16" in mode else torch.float32
    module = (mbaops.freeze(build()) if "frozen" in mode else build()).to(dtype)

    def choices_on(device):
        with FakeTensorMode(), torch.no_grad(), explain() as decisions:
            state = {
                key: torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                for key, tensor in [*module.named_parameters(), *module.named_buffers()]
            }
            x = torch.empty(shape, dtype=dtype, device=device)
            with torch.autocast(device, torch.float16, enabled="autocast" in mode):
                out = torch.func.functional_call(module, state, x)
        assert out.device.type == device and out.shape[0] == shape[0]
        # Stock's fake convolutions give other layouts on the two devices.
        return [(d.op, d.candidate) for d in decisions if d.op != "change_layout"]

    with emulated():
        monkeypatch.setitem(native.backends, "cuda", native.backends["cpu"])
        on_gpu = choices_on("cuda")
        assert any(candidate != "stock" for _, candidate in on_gpu)
        if "autocast" not in mode:
            assert choices_on("cpu") == on_gpu
