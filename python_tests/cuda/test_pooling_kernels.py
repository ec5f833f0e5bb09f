"""The kernels of MBA-ASPP's branches: their traffic, and their tiles on a full GPU."""

import pytest
import torch

from mbaops.ops.global_pools import global_pools
from mbaops.ops.layer_norm import layer_norm
from python_tests.emulator.library import emulated
from python_tests.ops.contract import CHANNELS_LAST, check
from python_tests.ops.specs import global_pools as pools
from python_tests.ops.specs import layer_norm as norms
from python_tests.ops.specs import pooled_levels as levels

LARGE = {
    "global_pools": (pools, lambda: pools.arguments((2, 264, 7, 6), (4, 4), readers=1)),
    "layer_norm": (norms, lambda: norms.arguments(23, 2, 1024)),
    "pooled_levels": (levels, lambda: levels.arguments((3, 72, 12, 13), "conv")),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LARGE)
def test_blocks_that_take_many_rows_or_wide_slices(name, dtype):
    module, arguments = LARGE[name]
    with emulated(multiprocessors=1):
        check(module.SPECS[0], arguments(), dtype, layout=CHANNELS_LAST)


def traffic(function):
    """The result, and the bytes that go to or come from device memory for it."""
    with emulated(count_traffic=True, multiprocessors=1) as counters:
        return function(), 32 * counters.launch_sectors


def test_three_poolings_read_the_map_once_and_all_its_gradients_add_up_in_one_pass():
    x = torch.randn(8, 32, 9, 9).contiguous(memory_format=CHANNELS_LAST).requires_grad_()
    weight = torch.randn(32, 1, 5, 5)
    outs, forward = traffic(lambda: global_pools(x, weight, True, True, 4))
    _, backward = traffic(lambda: torch.autograd.grad(outs, x, [*map(torch.ones_like, outs)]))
    assert 1 <= forward / x.nbytes < 1.1
    assert 6 <= backward / x.nbytes < 6.2  # it reads x and four gradients, and writes one


def test_layer_norm_moves_each_tensor_once():
    x, parameters = torch.randn(2, 200, 192).bfloat16().requires_grad_(), torch.randn(3, 192)
    outs, forward = traffic(lambda: layer_norm(x, *parameters, 1e-6, 3))
    _, backward = traffic(lambda: torch.autograd.grad(outs, x, [*map(torch.ones_like, outs)]))
    assert 2 <= forward / x.nbytes < 2.1
    assert 3 <= backward / x.nbytes < 3.1
