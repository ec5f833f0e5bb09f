"""A frozen network replays its calls, and notices whatever makes a recording stale."""

import copy
import pickle
import threading
import weakref
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torchvision.transforms import v2

import mbaops
from mbaops import fusion
from mbaops.patching.tape import record
from python_tests.ops.contract import RawCalls
from python_tests.patching.test_swap import assert_close, block


def network():
    last = nn.Dropout(1.0), nn.Sequential(), nn.PReLU()
    return nn.Sequential(block(), nn.LeakyReLU(), nn.Conv2d(16, 16, 3), *last).eval()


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
        __module__ = "timm.layers.example"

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


def replace_by_an_equal_weight_and_write(model):
    model[5].weight = nn.Parameter(model[5].weight.clone(), False)
    model(torch.ones(1, 16, 6, 7))
    model[5].weight.fill_(3)


EDITS = {
    "equal parameter": replace_by_an_equal_weight_and_write,
    "first child": lambda m: m[4].append(nn.Tanh()),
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


@pytest.mark.parametrize(
    "build",
    [
        lambda f: v2.Lambda(f),
        lambda f: v2.Compose([f]),
        lambda f: nn.TransformerEncoderLayer(7, 1, 8, activation=f),
        lambda f: nn.TransformerEncoderLayer(7, 1, 8, activation=partial(f)),
    ],
)
def test_a_users_function_inside_a_librarys_module_is_always_called(build, x):
    stock = nn.Sequential(block(), nn.Flatten(1, 2), build(lambda x: x / x.numpy().max()))
    frozen = warmed(mbaops.freeze(stock), 9 * torch.randn_like(x))
    assert_close(frozen(x), stock.eval().requires_grad_(False)(x))


def test_a_network_that_is_compiled_in_place_runs_its_compiled_code(x):
    frozen, graph = warmed(mbaops.freeze(block()), x), Mock(return_value=[x])
    frozen.compile(backend=lambda *_: lambda *inputs: graph(*inputs), fullgraph=True)
    warmed(frozen, x)(x)
    assert graph.call_count == 4


def test_overlapping_recordings_leave_torch_as_it_was(x):
    entered, first_is_done = threading.Event(), threading.Event()
    second = threading.Thread(
        target=record, args=(lambda x: (entered.set(), first_is_done.wait(9)), x)
    )
    record(lambda x: (second.start(), entered.wait(9)), x)
    first_is_done.set()
    second.join()
    assert not is_in_torch_dispatch_mode()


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
