import copy
import pickle
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import mbaops
from mbaops import freeze, native
from mbaops.models.backbone import create_backbone
from mbaops.nn.aspp import MBAASPP
from python_tests.ops.contract import CHANNELS_LAST, RawCalls, error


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
    # The input of the OMRB's norm has another reader, so that norm cannot be folded.
    assert count(frozen, nn.BatchNorm2d) == 1
    assert not any(p.requires_grad for p in frozen.parameters())

    x = torch.randn(2, 7, 11, 8)
    expected = module.eval()(x)
    for variant in (frozen, freeze(frozen), pickle.loads(pickle.dumps(frozen))):
        torch.testing.assert_close(variant(x), expected, atol=1e-4, rtol=1e-4)
    with mbaops.use_reference():
        torch.testing.assert_close(frozen(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet26d", "mobilenetv3_small_050", "regnety_002", "res2net50_48w_2s"]
)
def test_a_timm_trunk_loses_its_norms(name):
    trunk = with_statistics(create_backbone(name, (4, 16))[0]).eval()
    frozen = freeze(trunk)
    # The deep stem of resnet26d is a sequence of its own, which ends before its last norm.
    assert count(frozen, nn.BatchNorm2d) == (name == "resnet26d")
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


READERS = {
    "whole": lambda layers, x: layers(x) + x,
    "indexed": lambda layers, x: layers(x) + layers[0](x),
    "sliced": lambda layers, x: layers[:1](x),
    "walked": lambda layers, x: torch.cat(list(accumulate(layers, lambda y, f: f(y), initial=x))),
}


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("from_above", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_a_convolution_read_before_its_norm_keeps_its_result(name, from_above, patched):
    module = Reader(READERS[name])
    if from_above:
        module.layers = Reader(READERS["whole"])
        module.read = lambda inner, x: READERS[name](inner.layers, x)
    module, x = with_statistics(nn.Sequential(module)).eval(), torch.randn(2, 4, 5, 5)
    if patched:
        mbaops.patch(module)
    frozen = freeze(module)
    torch.testing.assert_close(frozen(x), module(x))
    assert count(frozen, nn.BatchNorm2d) == (name != "whole")


class WithOption(Reader):
    def forward(self, x, tap=False):
        return self.layers[0](x) if tap else self.layers(x)


class WithMethod(Reader):
    def tap(self, x):
        return self.layers[0](x)


class WithSwitch(Reader):
    def __init__(self, read):
        super().__init__(read)
        self.taps = False

    def forward(self, x):
        return self.layers[0](x) if self.taps else self.layers(x)


class WithTypeTest(Reader):
    def forward(self, x):
        return self.layers[0](x) if isinstance(x, torch.Tensor) else self.layers(x[0])


@pytest.mark.parametrize(
    ("cls", "tap"),
    [
        (WithOption, lambda m, x: m(x, True)),
        (WithMethod, WithMethod.tap),
        (WithSwitch, lambda m, x: setattr(m, "taps", True) or m(x)),
        (WithTypeTest, lambda m, x: m(x)),
    ],
)
def test_a_use_that_no_trace_shows_keeps_its_result(cls, tap):
    module, x = with_statistics(cls(READERS["whole"])).eval(), torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(tap(freeze(module), x), tap(module, x))


def test_a_sequence_that_other_code_shares_is_not_folded():
    reader = Reader(READERS["sliced"])
    module, x = (
        with_statistics(nn.Sequential(reader.layers, reader)).eval(),
        torch.randn(2, 4, 5, 5),
    )
    torch.testing.assert_close(freeze(module)(x), module(x))


def test_a_norm_that_is_not_folded_still_runs_in_the_convolutions_kernel():
    module = WithOption(None)
    module.layers = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.SiLU())
    frozen = freeze(with_statistics(module))
    x = torch.randn(1, 64, 20, 20).contiguous(memory_format=CHANNELS_LAST)
    assert error(frozen(x), module.eval()(x).detach()) < 1e-5
    with torch.profiler.profile() as profile:
        frozen(x)
    names = {event.name for event in profile.events()}
    assert not names & {"aten::batch_norm", "aten::silu", "mbaops::norm_act_forward"}
    assert names & {"mbaops::conv_gemm", "mbaops::conv_gemm_paired"}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "edit", [nn.utils.weight_norm, lambda conv: prune.l1_unstructured(conv, "weight", 0.3)]
)
def test_a_computed_weight_stays_computed(edit):
    module = with_statistics(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))).eval()
    edit(module[0])
    x = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(freeze(module)(x), module(x))


@pytest.mark.parametrize(("kernel", "rate"), [(1, 1), (3, 1), (3, 18)])
def test_a_weight_is_packed_once_and_again_when_it_changes(kernel, rate):
    first, second = (nn.Conv2d(64, 64, kernel, 1, kernel // 2 * rate, rate) for _ in "12")
    frozen, x = freeze(first), torch.randn(1, 64, 16, 16).contiguous(memory_format=CHANNELS_LAST)

    def packs(module, like):
        with RawCalls() as recorder:
            assert error(module(x), like(x).detach()) < 1e-5
        return "pack_weight" in recorder.names

    assert packs(frozen, first) and not packs(frozen, first)
    frozen.load_state_dict(second.state_dict())
    assert packs(frozen, second) and not packs(frozen, second)
    assert packs(frozen.double().float(), second)
    assert packs(pickle.loads(pickle.dumps(frozen)), second)
    with native.attached(native.library_path(f"cpu_{native.instruction_sets()[-1]}")):
        assert error(frozen(x), second(x).detach()) < 1e-5
    mbaops.patch(first)
    assert not packs(first.requires_grad_(False), first)


def test_freezing_and_running_work_in_inference_mode():
    module, x = MBAASPP(32, 32, branch_channels=32, pool_size=3), torch.randn(1, 32, 12, 12)
    with torch.inference_mode():
        frozen = freeze(module)
        out = frozen(x)
    assert error(out, module.eval()(x).detach()) < 1e-4
    frozen(x.requires_grad_()).sum().backward()
    assert x.grad.abs().sum() > 0


def test_a_copy_made_in_inference_mode_notices_new_weights():
    first, second = (freeze(nn.Conv2d(64, 64, 3, padding=1)) for _ in "12")
    x = torch.randn(1, 64, 16, 16)
    with torch.inference_mode():
        copied = copy.deepcopy(first)
        copied(x)
        copied.load_state_dict(second.state_dict())
        assert error(copied(x), second(x)) < 1e-5


@pytest.mark.parametrize("separable", [False, True])
def test_a_frozen_esp_block_keeps_only_its_arms_weights(separable):
    block = with_statistics(mbaops.nn.ESP(20, separable=separable)).eval()
    frozen, x = freeze(freeze(block)), torch.randn(1, 20, 20, 40)
    assert count(frozen, nn.Conv2d) == 1
    assert error(frozen(x), block(x).detach()) < 1e-5
    with mbaops.use_reference():
        assert error(frozen(x), block(x).detach()) < 1e-5


def test_a_method_named_frozen_replaces_its_module():
    class Doubling(nn.Module):
        def frozen(self):
            return nn.Tanh()

    assert type(freeze(nn.Sequential(Doubling()))[0]) is nn.Tanh
