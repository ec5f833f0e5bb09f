import copy
import pickle

import pytest
import torch
from torch import nn

import mbaops
from mbaops import freeze
from mbaops.models.backbone import create_backbone
from mbaops.nn.aspp import MBAASPP
from mbaops.nn.dense_conv import FrozenConv2d


def with_statistics(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            for tensor in (layer.weight, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                nn.init.normal_(tensor, std=0.2)
    return module


def count(module, kind):
    return sum(isinstance(layer, kind) for layer in module.modules())


def test_the_copy_matches_and_the_original_is_untouched():
    module = with_statistics(
        MBAASPP(7, 12, branch_channels=8, pool_size=5, transformer_channels=16)
    )
    nn.init.normal_(module.caps.weights)
    before = copy.deepcopy(module.state_dict())
    frozen = freeze(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and all(p.requires_grad for p in module.parameters())
    assert count(frozen, nn.BatchNorm2d) == 0
    assert not any(p.requires_grad for p in frozen.parameters())

    x = torch.randn(2, 7, 11, 8)
    expected = module.eval()(x)
    for variant in (frozen, freeze(frozen), pickle.loads(pickle.dumps(frozen))):
        torch.testing.assert_close(variant(x), expected, atol=1e-4, rtol=1e-4)
    with mbaops.use_reference():
        torch.testing.assert_close(frozen(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "resnet26d", "mobilenetv3_small_050", "regnety_002"])
def test_a_timm_trunk_loses_all_its_norms(name):
    trunk = with_statistics(create_backbone(name, (4, 16))[0]).eval()
    frozen = freeze(trunk)
    assert count(frozen, nn.BatchNorm2d) == 0 and count(frozen, FrozenConv2d) > 0
    assert frozen.feature_info.channels() == trunk.feature_info.channels()
    x = torch.randn(1, 3, 45, 38).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        for found, expected in zip(frozen(x), trunk(x), strict=True):
            assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_sequence_folds_only_what_is_safe():
    shared, hooked = nn.Conv2d(4, 4, 3, padding="same", groups=2), nn.Conv2d(4, 4, 1)
    hooked.register_forward_hook(lambda _, __, out: out.tanh())
    module = nn.Sequential(
        *(shared, nn.BatchNorm2d(4), nn.ReLU()),
        *(shared, nn.BatchNorm2d(4)),
        *(hooked, nn.BatchNorm2d(4)),
        *(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)),
    )
    frozen, x = freeze(with_statistics(module)), torch.randn(2, 4, 5, 5)
    assert count(frozen, nn.BatchNorm2d) == 2
    torch.testing.assert_close(frozen(x), module.eval()(x), atol=1e-4, rtol=1e-4)


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, x):
        return self.read(self.layers, x)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("read", "norms"),
    [
        (lambda layers, x: layers(x) + x, 0),
        (lambda layers, x: layers(x) + layers[0](x), 1),
        (lambda layers, x: layers[:1](x), 1),
        (lambda layers, x: layers[0](x) if x.shape[0] > 1 else layers(x), 1),
    ],
    ids=["whole", "indexed", "sliced", "untraceable"],
)
def test_a_convolution_read_before_its_norm_keeps_its_result(read, norms, patched):
    module, x = with_statistics(Reader(read)).eval(), torch.randn(2, 4, 5, 5)
    if patched:
        mbaops.patch(module)
    frozen = freeze(module)
    assert count(frozen, nn.BatchNorm2d) == norms
    torch.testing.assert_close(frozen(x), module(x))
