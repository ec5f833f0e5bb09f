"""Two ranks with unequal shares of a batch get what one gets from all of it.

PyTorch's SyncBatchNorm refuses to synchronise on the CPU, so its forward is replaced by the same
sums over gloo. The ranks are threads, each with a process group of its own.
"""

import copy
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mbaops
from mbaops.models.espnet import espnet_dbaspp
from python_tests.nn.fused_paths import randomised


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, total = group, x.clone()
        group.allreduce([total]).wait()
        return total

    @staticmethod
    def backward(ctx, grad):
        return AllReduce.apply(grad, ctx.group), None


def synchronised_forward(norm, x):
    moments = torch.stack([(x**power).sum((0, 2, 3), keepdim=True) for power in range(3)])
    count, total, squares = AllReduce.apply(moments, norm.process_group)
    mean = total / count
    normed = (x - mean) * (squares / count - mean**2 + norm.eps).rsqrt()
    return normed * norm.weight[:, None, None] + norm.bias[:, None, None]


@pytest.mark.parametrize(
    "build",
    [
        lambda: mbaops.nn.MBAASPP(3, 8, [2], 8, branches=["carafe_avg"]),
        lambda: mbaops.nn.MPFA(3, 16),
        lambda: espnet_dbaspp(3, p=1, q=1, context_norm=True),
    ],
    ids=["mba_aspp", "mpfa", "espnet_dbaspp"],
)
def test_every_norm_synchronises(build, monkeypatch):
    module, x = randomised(build()), torch.randn(4, 3, 19, 21, dtype=torch.float64)
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0

    def step(model, images):
        out = model(images)
        return out, torch.autograd.grad(out.sin().sum(), list(model.parameters()))

    def run_rank(rank):
        group = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(module), group)
        return step(model, x.split([3, 1])[rank])

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", synchronised_forward)
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        outs, grads = zip(*pool.map(run_rank, range(2)), strict=True)
    with mbaops.use_reference():
        expected, expected_grads = step(module, x)
    torch.testing.assert_close(torch.cat(outs), expected)
    torch.testing.assert_close(tuple(map(torch.add, *grads)), expected_grads)
