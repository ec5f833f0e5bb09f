"""What users do to the layers of a module takes effect, fused or frozen."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import mbaops
from mbaops.nn import ASPP, DBASPP, ESP, MBAASPP, MPFA, MRB, OMRB
from mbaops.nn.decoder import Decoder
from python_tests.nn.fused_paths import randomised

MODULES = {
    "mrb": partial(MRB, 6),
    "omrb": partial(OMRB, 6),
    "aspp": partial(ASPP, 6, 4, [2], 4, caps=True, aggregator="overlap_cnn"),
    "aspp_mrb": partial(ASPP, 6, 4, [], 4, caps=True, aggregator="mrb"),
    "mba_aspp": partial(
        MBAASPP,
        6,
        4,
        [],
        4,
        branches=["carafe_conv", "ppt_avg"],
        pool_size=3,
        transformer_channels=8,
    ),
    "esp": partial(ESP, 6, 11),
    "esp_separable": partial(ESP, 6, 11, stride=2, separable=True),
    "dbaspp": partial(DBASPP, 6, [1], [2], 3, norm=True),
    "mpfa": partial(MPFA, 6, 8, [2], [2], [3]),
}


class Adapter(nn.Module):
    """Like a LoRA layer, it shows the weight of the layer that it wraps and yet adds to it."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, *inputs):
        return self.base(*inputs) + 1


def edited(module, name, edit):
    module = copy.deepcopy(module)
    layer = module.get_submodule(name)
    if edit == "hook":
        layer.register_forward_hook(lambda _, __, out: out + 1)
    else:
        module.set_submodule(name, Adapter(layer))
    return module


@pytest.fixture(params=MODULES)
def module(request):
    module = randomised(MODULES[request.param]()).eval()
    for name, parameter in module.named_parameters():
        if name == "caps.weights":
            nn.init.normal_(parameter)
    return module


@pytest.fixture
def x():
    return torch.randn(2, 6, 13, 11, dtype=torch.float64)


def assert_all_paths_give(expected, module, x, note):
    with torch.no_grad():
        for variant in (module, mbaops.freeze(module)):
            torch.testing.assert_close(variant(x), expected, msg=lambda text: f"{note}: {text}")


def test_a_hook_or_a_wrapper_on_any_layer_takes_effect(module, x):
    for name, layer in module.named_modules():
        if not name or isinstance(layer, nn.ModuleList):
            continue
        hooked, calls = edited(module, name, "hook"), []
        hooked.get_submodule(name).register_forward_hook(lambda *_, calls=calls: calls.append(1))
        with mbaops.use_reference():
            expected = hooked(x)
        assert calls, name
        assert_all_paths_give(expected, hooked, x, f"hook on {name}")
        assert_all_paths_give(expected, edited(module, name, "wrap"), x, f"wrapper on {name}")


def weighted_layers(module):
    return [layer for layer in module.modules() if isinstance(layer, (nn.Conv2d, nn.Linear))]


def test_pruned_layers_train(module, x):
    for layer in weighted_layers(module):
        prune.l1_unstructured(layer, "weight", 0.3)
    optimiser = torch.optim.SGD(module.parameters(), 1e-3)
    for _ in range(2):
        module(x).square().mean().backward()
        optimiser.step()
    out = module(x)
    for layer in weighted_layers(module):
        prune.remove(layer, "weight")
    torch.testing.assert_close(out, module(x))


def test_parametrised_layers_freeze(module, x):
    expected = module(x)
    for layer in weighted_layers(module):
        parametrizations.weight_norm(layer)
    assert_all_paths_give(expected, module, x, "weight_norm")


def test_another_padding_mode_takes_effect(module, x):
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            conv.padding_mode = "replicate"
    stock = copy.deepcopy(module)
    for conv in stock.modules():
        if isinstance(conv, nn.Conv2d):
            conv.forward = partial(nn.Conv2d.forward, conv)
    assert_all_paths_give(stock(x), module, x, "replicate")


def test_a_decoder_with_another_convolution_freezes(x):
    decoder = Decoder(6, 6, 4).eval()
    decoder.conv.dilation = decoder.conv.padding = (2, 2)
    inputs = (x.float(), x.float()[:, :, ::2, ::2])
    torch.testing.assert_close(mbaops.freeze(decoder)(*inputs), decoder(*inputs))


def test_a_frozen_block_runs_as_a_data_parallel_replica(x):
    frozen = mbaops.freeze(ESP(6).double())
    replica = frozen._replicate_for_data_parallel()
    for name, parameter in frozen.named_parameters():
        setattr(replica, name, parameter.data)
    torch.testing.assert_close(replica(x), frozen(x))
