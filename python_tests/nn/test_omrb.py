import copy

import pytest
import torch
from torch import nn

import mbaops
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB
from python_tests.nn.fused_paths import saved_storages


def plain_omrb(block, x):
    """The definition, by calling the stock children."""
    z = nn.functional.conv2d(x, block.overlap.weight)
    hidden = block.layer_norm(z.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    hidden = nn.functional.hardswish(block.mrb.expand(hidden))
    hidden = nn.functional.hardswish(block.mrb.depthwise(hidden))
    return block.batch_norm(z).relu() + block.mrb.project(hidden)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(6),
        nn.BatchNorm2d(6, momentum=None),
        nn.BatchNorm2d(6, affine=False, track_running_stats=False),
        nn.GroupNorm(2, 6),
    ],
    ids=["default", "cumulative", "bare", "replaced"],
)
def test_training_then_evaluation_follow_the_stock_norm(norm):
    block = OMRB(5, 6, dropout=0)
    block.batch_norm = norm
    stock = copy.deepcopy(block)
    for training in (True, True, False):
        x = 2 * torch.randn(3, 5, 4, 7) + 1
        torch.testing.assert_close(block.train(training)(x), plain_omrb(stock.train(training), x))
    torch.testing.assert_close(block.state_dict(), stock.state_dict())


def test_sync_batch_norm_is_called_when_it_has_to_synchronise(monkeypatch):
    block = nn.SyncBatchNorm.convert_sync_batchnorm(OMRB(5, 6, dropout=0))
    x = torch.randn(3, 5, 4, 7)
    torch.testing.assert_close(block(x), plain_omrb(block, x))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda self, z: z + 3)
    torch.testing.assert_close(block(x), plain_omrb(block, x))


def test_a_later_training_step_leaves_the_gradient_of_an_evaluation_alone():
    block, x = OMRB(5, 6).eval(), torch.randn(2, 5, 4, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(plain_omrb(block, x).sum(), x)
    out = block(x)
    block.train()(3 * x + 2)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], expected)


def test_batched_gradients_of_an_nchw_map(backend):
    block = OMRB(5, 6, dropout=0).to(backend)
    x = torch.randn(2, 5, 4, 4, device=backend, requires_grad=True)
    grads = torch.randn(3, 2, 6, 4, 4, device=backend)
    found, expected = (
        torch.autograd.grad(out, x, grads, is_grads_batched=True)
        for out in (block(x), plain_omrb(block, x))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mrb_saves_under_half_of_stock_activation_memory(dtype):
    block = MRB(16).to(dtype)
    x = torch.randn(2, 16, 12, 12, dtype=dtype, requires_grad=True)

    def saved_bytes():
        with saved_storages() as storages:
            block(x)
        return sum(storage.nbytes() for storage in storages.values())

    with mbaops.use_reference():
        stock = saved_bytes()
    assert 0 < saved_bytes() < stock / 3
