"""A patched block or sequence gives stock's result, dtype and layout, however it is written."""

import copy
import threading

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from timm.models.resnet import BasicBlock
from torch import nn

import mbaops
from mbaops.fusion.plan import trace
from mbaops.fusion.tracing import record_calls
from python_tests.ops.contract import CHANNELS_LAST, error


def patched(module):
    mbaops.patch(module := copy.deepcopy(module))
    return module


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("legacy_xception", {}),
        ("resnet10t", {"feature_cls": "hook"}),
        ("mobilenetv3_small_050", {"feature_location": "expansion"}),
        ("selecsls42", {}),
        ("mnasnet_small", {"feature_cls": "hook"}),
    ],
)
@torch.no_grad()
def test_extractors_that_use_hooks_or_tap_several_maps(name, options):
    stock = timm.create_model(name, features_only=True, **options).eval()
    x = torch.randn(1, 3, 64, 64)
    for model in patched(stock), mbaops.freeze(stock):
        for found, expected in zip(model(x), stock(x), strict=True):
            assert error(found, expected) < 1e-4


def test_checkpointing_that_was_on_before_the_patch_stays_on():
    stock, saved = timm.create_model("regnetx_002"), []
    stock.set_grad_checkpointing()
    for model in stock, patched(stock):
        saved.append(sizes := [])
        with torch.autograd.graph.saved_tensors_hooks(sizes.append, lambda _: None):
            model(torch.randn(2, 3, 64, 64))
    expected, found = (sum(tensor.numel() for tensor in tensors) for tensors in saved)
    assert found <= expected


def test_tracing_disturbs_neither_the_module_nor_other_threads():
    other, results = nn.Sequential(nn.ReLU()), []

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.seen = nn.ReLU(), []

        def forward(self, x):
            thread = threading.Thread(target=lambda: results.append(other(torch.ones(1))))
            thread.start()
            thread.join()
            self.seen.append(x)
            return self.act(x)

    block = Block()
    block.act.register_forward_hook(lambda *_: results.append("hook"))
    assert record_calls(block, training=False) is not None
    assert results == [1] and not block.seen


@pytest.mark.parametrize(
    "build", [lambda: BasicBlock(32, 32), lambda: nn.Sequential(nn.BatchNorm2d(32), nn.PReLU())]
)
def test_the_dtype_under_autocast(build):
    stock, x = build(), torch.randn(2, 32, 32, 32)
    with torch.autocast("cpu"):
        assert patched(stock)(x).dtype == stock(x).dtype == torch.bfloat16


@torch.no_grad()
def test_a_sum_takes_the_layout_of_its_first_operand():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(32, 32, 3, padding=1).to(memory_format=CHANNELS_LAST)

        def forward(self, x):
            return x + self.conv(x)

    block, x = Block(), torch.randn(2, 32, 32, 32)
    found = trace(block).run(block, x)
    assert found.stride() == block(x).stride() and error(found, block(x)) < 1e-5


class Doubling(nn.Sequential):
    def __call__(self, x):
        return 2 * super().__call__(x)


def with_edit(name, value):
    conv = nn.Conv2d(32, 8, 3, 2, 1, bias=False)
    setattr(conv, name, value)
    return conv


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv2d(32, 8, 3, (2,), (1,)),
        lambda: with_edit("stride", 1),
        lambda: with_edit("padding", 0),
        lambda: with_edit("weight", nn.Parameter(torch.randn(5, 32, 3, 3))),
        lambda: Doubling(nn.Conv2d(32, 8, 1)),
    ],
)
@torch.no_grad()
def test_unusual_layers(build):
    stock = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), build(), nn.PReLU()).eval()
    x = torch.randn(2, 32, 32, 32)
    torch.testing.assert_close(patched(stock)(x), stock(x), atol=1e-4, rtol=1e-4)


def test_a_norm_of_timms_on_vectors_activates_once():
    norm = SyncBatchNormAct(8)
    norm.drop, norm.act = nn.Identity(), nn.SiLU()
    stock, x = nn.Sequential(nn.Flatten(), norm).eval(), torch.randn(4, 2, 2, 2)
    torch.testing.assert_close(mbaops.fusion.run(stock, x), stock(x))


def test_a_single_value_raises_stocks_error():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        patched(BatchNormAct2d(8))(torch.randn(1, 8, 1, 1))
