"""Layers that run in fp32 inside a half type give that type, and no less precision than stock."""

import pytest
import torch

import mbaops
from mbaops.nn import MRB
from mbaops.nn.dense_conv import DenseConv2d
from mbaops.selection import explain, force, hardware
from mbaops.selection.choice import forget_decisions
from python_tests.nn.fused_paths import saved_storages
from python_tests.ops.contract import CHANNELS_LAST, RawCalls, error


def results(layer, x):
    x = x.clone().requires_grad_()
    out = layer(x)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], grad.to(out.dtype))


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST])
@pytest.mark.parametrize("kind", ["mrb", "conv"])
def test_autocast_rounds_only_the_result(kind, layout):
    layer = MRB(256, 64) if kind == "mrb" else DenseConv2d(256, 256, 3, padding=1)
    x = torch.randn(2, 256, 3, 4).contiguous(memory_format=layout)
    with mbaops.use_reference():
        expected = results(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        out, *grads = results(layer, x)
    assert out.dtype == torch.bfloat16 and out.is_contiguous(memory_format=layout)
    assert error(out, expected[0]) < 2**-9
    for found, wanted in zip(grads, expected[1:], strict=True):
        assert error(found, wanted) < 1e-5


def test_upcast_inference_keeps_the_epilogue_and_the_packed_weight():
    layers = torch.nn.Conv2d(64, 48, 1), torch.nn.BatchNorm2d(48), torch.nn.ReLU6()
    block, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 64, 5, 6)
    frozen = mbaops.freeze(block)
    with torch.autocast("cpu", torch.bfloat16), force(dense_conv_precision="upcast"):
        frozen(x)
        with RawCalls() as recorder:
            out = frozen(x)
    assert list(recorder.names) == ["conv_gemm"]
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    assert error(out, block(x).detach()) < 2**-8


def test_a_type_that_onednn_lacks_is_always_upcast(monkeypatch, request):
    monkeypatch.setattr(hardware, "_ONEDNN_TYPES", (torch.float32,))
    forget_decisions()
    request.addfinalizer(forget_decisions)
    layer, x = DenseConv2d(20, 24, 3, padding=1).half(), torch.randn(2, 20, 19, 17).half()
    with explain() as decisions:
        found = results(layer, x)
    assert decisions[0].candidate == "upcast"
    assert all(tensor.dtype == torch.float16 for tensor in found)
    for actual, wanted in zip(found, results(layer.float(), x.float()), strict=True):
        assert error(actual, wanted) < 2**-11
    with pytest.raises(RuntimeError, match="should be the same"):
        layer(x)


def test_a_small_mrb_compiles_under_autocast():
    layer, x = MRB(8), torch.randn(2, 8, 3, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        out = compiled(x)
    out.sum().backward()
    assert error(out.detach(), layer(x).detach()) < 2**-5
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("size", [(1, 1), (5, 6)])
def test_a_few_half_pixels_take_a_product(size):
    layer = DenseConv2d(40, 24, 1).bfloat16()
    x = torch.randn(2, 40, *size).bfloat16().contiguous(memory_format=CHANNELS_LAST)
    found = results(layer, x)
    for actual, wanted in zip(found, results(layer.float(), x.float()), strict=True):
        assert actual.dtype == torch.bfloat16 and error(actual, wanted) < 2**-8


@pytest.mark.parametrize("precision", ["stock", "upcast"])
@pytest.mark.parametrize(("kind", "share"), [("mrb", 1 / 3), ("dense_conv", 1)])
def test_either_precision_is_right_and_saves_no_more_than_a_half_type(kind, share, precision):
    layer = (MRB(16) if kind == "mrb" else DenseConv2d(16, 24, 3, padding=1)).bfloat16()
    x = torch.randn(2, 16, 12, 12).bfloat16()

    def run():
        with saved_storages() as saved:
            return results(layer, x), sum(storage.nbytes() for storage in saved.values())

    with mbaops.use_reference():
        stock, stock_bytes = run()
    with force(**{f"{kind}_precision": precision}), explain() as decisions:
        found, saved_bytes = run()
    assert (f"{kind}_precision", precision) in {(d.op, d.candidate) for d in decisions}
    assert 0 < saved_bytes <= share * stock_bytes
    for ours, theirs, exact in zip(found, stock, results(layer.float(), x.float()), strict=True):
        assert ours.dtype == torch.bfloat16
        assert error(ours, exact) <= max(2**-8, 1.5 * error(theirs, exact))
