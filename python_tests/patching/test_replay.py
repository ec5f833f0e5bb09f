"""A frozen network replays its calls, and notices whatever makes a recording stale."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import mbaops
from mbaops import fusion
from mbaops.patching.tape import record
from python_tests.ops.contract import RawCalls
from python_tests.patching.test_swap import assert_close, block


def network():
    return nn.Sequential(block(), nn.LeakyReLU(), nn.Conv2d(16, 16, 3), nn.Dropout(1.0)).eval()


def warmed(module, x):
    for _ in range(3):
        module(x)
    return module


@pytest.fixture
def x():
    return torch.randn(1, 16, 6, 7)


@pytest.mark.parametrize("build", [network, block, lambda: mbaops.nn.MRB(16)])
def test_a_replay_computes_a_new_input_without_calling_a_layer(build, x, monkeypatch):
    stock = build().eval()
    frozen = warmed(mbaops.freeze(stock), x)
    frozen_copy = warmed(pickle.loads(pickle.dumps(frozen)), x)
    other, larger = torch.randn_like(x), torch.randn(2, 16, 6, 7)
    assert_close(frozen(larger), stock(larger))
    expected, first = stock(other), frozen(x)
    kept = first.clone()
    monkeypatch.setattr(fusion, "run", None)
    assert_close(frozen(other), expected)
    assert_close(frozen_copy(other), expected)
    assert torch.equal(first, kept)


def test_our_networks_replay_their_logits(monkeypatch):
    stock, x = mbaops.create_model("espnet", 3, p=1, q=1).eval(), torch.randn(1, 3, 32, 40)
    frozen, expected = mbaops.freeze(stock), (stock(x), stock.logits(x))
    warmed(frozen, torch.randn_like(x)), warmed(frozen.logits, torch.randn_like(x))
    monkeypatch.setattr(nn.Module, "__call__", None)
    assert_close((frozen(x), frozen.logits(x)), expected)


@pytest.mark.parametrize("views", [False, True])
def test_an_nchw_image_runs_in_nhwc_unless_a_layer_refuses_that(views):
    class Flat(nn.Module):
        __module__ = "timm.example"

        def forward(self, x):
            return x.view(len(x), -1) if views else x

    stock = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), block(), Flat()).eval()
    frozen, x = mbaops.freeze(stock), torch.randn(2, 3, 8, 8)
    for _ in range(3):
        with RawCalls() as recorder:
            out = frozen(x)
        assert_close(out, stock(x))
        assert out.is_contiguous()
    assert ("conv_unfolded" in recorder.names) != views


EDITS = {
    "hook": lambda m: m[0][2].register_forward_hook(lambda _, __, out: out + 1),
    "pre-hook": lambda m: m[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "attribute": lambda m: setattr(m[1], "negative_slope", 3.0),
    "layer": lambda m: m.__setitem__(1, nn.Tanh()),
    "weight in place": lambda m: m[0][0].weight.mul_(2),
    "weight's data": lambda m: setattr(m[0][0].weight, "data", 2 * m[0][0].weight),
    "parameter": lambda m: setattr(m[2], "weight", nn.Parameter(2 * m[2].weight, False)),
    "forward": lambda m: setattr(m[1], "forward", torch.tanh),
    "added layer": lambda m: m.append(nn.Tanh()),
    "bias in place": lambda m: m[0][6].bias.add_(1),
    "mode": lambda m: m[3].train(),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_recording_takes_effect(name, x):
    frozen = warmed(mbaops.freeze(network()), x)
    twin, before = mbaops.unpatch(copy.deepcopy(frozen)), frozen(x)
    for module in (frozen, twin):
        EDITS[name](module)
    for _ in range(3):
        assert_close(frozen(x), twin(x))
    assert not torch.allclose(before, twin(x))


def test_the_callers_settings_take_effect(x):
    frozen, seen = warmed(mbaops.freeze(network()), x), []
    with mbaops.selection.force(inverted_residual="stock"), RawCalls() as recorder:
        frozen(x)
    assert "mrb_forward" not in recorder.names
    warmed(frozen, x)
    with nn.modules.module.register_module_forward_hook(lambda *args: seen.append(args[0])):
        frozen(x)
    assert frozen[0][0] in seen
    with torch.autocast("cpu"):
        assert frozen(x).dtype == torch.bfloat16
    assert frozen(x.clone().requires_grad_()).requires_grad
    assert frozen.requires_grad_()(x).requires_grad


def test_a_users_own_layer_is_always_called(x):
    class Counting(nn.Identity):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x

    warmed(mbaops.freeze(nn.Sequential(block(), Counting())), x)(x)
    assert Counting.calls == 4


def test_a_recording_does_not_keep_its_network_alive(x):
    frozen = warmed(mbaops.freeze(network()), x)
    alive = weakref.ref(frozen)
    del frozen
    assert alive() is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x * len(x[x > 0]),
        lambda x: torch.tensor([1.0]).add_(x.sum()),
        lambda x: (x + 1, object()),
    ],
)
def test_calls_that_may_not_repeat_give_no_tape(function, x):
    assert record(function, x)[1] is None


def test_a_tape_follows_lists_views_and_writes(x):
    def function(x):
        left, right = (x + 1).chunk(2, dim=1)
        left.mul_(right)
        return {"joined": torch.cat([right, left]), "others": [x, left.max(dim=1)[1]]}

    (_, tape), other = record(function, x), torch.randn_like(x)
    torch.testing.assert_close(tape(other), function(other))
