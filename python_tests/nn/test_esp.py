import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import mbaops
from mbaops.nn import ESP
from mbaops.nn.esp import ESPStage
from mbaops.selection import force
from python_tests.nn.fused_paths import (
    assert_paths_agree,
    assert_second_gradients_agree,
    randomised,
)
from python_tests.ops.contract import RawCalls, error


def by_the_paper(block, x):
    a1, a2, a4, a8, a16 = (arm(block.reduce(x)) for arm in block.arms)
    merged = torch.cat([a1, a2, a2 + a4, a2 + a4 + a8, a2 + a4 + a8 + a16], 1)
    return block.act(block.norm(merged + x if block.residual else merged))


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize(("outs", "stride"), [(13, 1), (21, 1), (13, 2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_equals_its_definition(separable, outs, stride, layout):
    block = randomised(ESP(13, outs, stride, separable=separable)).to(memory_format=layout)
    assert block.residual == (outs == 13 and stride == 1)
    x = torch.randn(2, 13, 19, 21).contiguous(memory_format=layout)
    assert assert_paths_agree(block, x, by_the_paper).is_contiguous(memory_format=layout)


def test_pruning_and_replaced_children_take_effect():
    block, x = randomised(ESP(10)).eval(), torch.randn(1, 10, 9, 9, dtype=torch.float64)
    block.arms[1] = nn.Conv2d(2, 2, 3, padding=3, dilation=3).double()
    block.act = nn.GELU()
    prune.l1_unstructured(block.reduce, "weight", 0.5)
    with torch.no_grad():
        block.reduce.weight_orig.mul_(2)
    torch.testing.assert_close(block(x), by_the_paper(block, x))


def test_a_frozen_block_follows_casts_and_passes_gradients_to_its_input():
    block, x = randomised(ESP(10, separable=True)).eval(), torch.randn(1, 10, 9, 9)
    frozen = mbaops.freeze(block).float()
    x.requires_grad_()
    outs = frozen(x), block.float()(x)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(frozen(x).float(), outs[1], atol=0.1, rtol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_channels": 4}, "at least 5"),
        ({"stride": 3}, "stride must be 1 or 2"),
        ({"out_channels": 20, "residual": True}, "residual needs stride 1 and equal widths"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ESP(10, **options)


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"ESP: x must have shape \(N, 10, H, W\)"):
        ESP(10)(torch.randn(1, 9, 4, 4))


@pytest.mark.parametrize("shape", [(1, 40, 1, 1), (2, 40, 3, 2), (300, 40, 3, 1)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_maps_that_stock_convolutions_take(shape, layout):
    block, x = randomised(ESP(40)).float(), torch.randn(shape).contiguous(memory_format=layout)
    twin = copy.deepcopy(block).double()
    for ours, exact in (block, twin), (mbaops.freeze(block), mbaops.freeze(twin)):
        out = ours(x)
        assert out.is_contiguous(memory_format=layout)
        torch.testing.assert_close(out, exact(x.double()).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [(2, 2), (8, 32)], ids=["stock convolutions", "kernels"])
def test_autocast_gives_one_dtype_at_any_size(size):
    block, x = ESP(40), torch.randn(2, 40, *size)
    with torch.autocast("cpu", torch.bfloat16):
        assert block(x).dtype == mbaops.freeze(block)(x).dtype == torch.bfloat16


def stage(separable=False):
    return randomised(ESPStage(*(ESP(11, separable=separable) for _ in range(3))))


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("fixed_norm", [False, True])
def test_a_stage_equals_its_blocks_in_turn(separable, fixed_norm):
    blocks, x = stage(separable), torch.randn(2, 11, 19, 21)
    blocks[1].norm.train(not fixed_norm)
    assert_second_gradients_agree(blocks, x[:, :, :5])
    assert assert_paths_agree(blocks, x).grad_fn.name() == "EspStageBackward"


def test_a_stage_trains_by_winograd_in_float32():
    blocks, x = stage().float(), torch.randn(2, 11, 19, 21, requires_grad=True)
    for block in blocks:
        nn.init.ones_(block.act.weight)  # so that no rounding error crosses a kink
    twin, grad = copy.deepcopy(blocks).double(), torch.randn(x.shape)
    with force(esp_pyramid="winograd"), RawCalls() as recorder:
        ours = torch.autograd.grad(blocks(x), [x, *blocks[0].arms.parameters()], grad)
    exact = torch.autograd.grad(twin(x.double()), [x, *twin[0].arms.parameters()], grad.double())
    assert max(map(error, ours, exact)) < 1e-4
    assert {"esp_pyramid_winograd_forward", "esp_pyramid_winograd_backward"} <= {*recorder.names}


def test_a_stage_leaves_the_gradient_that_it_is_given_as_it_is():
    out = stage()(torch.randn(2, 11, 9, 21, dtype=torch.float64))
    grad = torch.ones_like(out)
    out.backward(grad)
    assert (grad == 1).all()


def test_a_stage_calls_a_block_that_has_a_hook():
    blocks, seen = stage(), []
    blocks[1].norm.register_forward_hook(lambda *call: seen.append(call[2].shape))
    blocks(torch.randn(2, 11, 9, 21, dtype=torch.float64))
    assert seen == [(2, 11, 9, 21)]
    assert [int(block.norm.num_batches_tracked) for block in blocks] == [1, 1, 1]
