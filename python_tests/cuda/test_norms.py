"""The CUDA norm kernels where summing in fp32 could lose digits."""

import pytest
import torch

from mbaops.ops.omrb import omrb_paths
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.omrb import Paths, channel_layer_norm
from python_tests.backends import BACKENDS
from python_tests.emulator.library import emulated
from python_tests.ops.contract import CHANNELS_LAST, error
from python_tests.ops.specs.norm_act import norm_act

CUDA_BACKENDS = [name for name in BACKENDS if name.startswith(("emulator", "gpu"))]
on_each_backend = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)


@on_each_backend
@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_batch_variance_beside_a_large_mean_and_an_outlier(backend, layout):
    x = (1000 + torch.randn(3, 4, 61, 67)).to(backend, memory_format=layout)
    x[0, 1, 0, 0] = 0
    mean, variance = x.new_zeros(2, 4)
    norm_act(x, Epilogue(mean, variance, batch_statistics=True, momentum=1))
    expected = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close((variance.double(), mean.double()), expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_outlier_or_a_huge_mean_costs_a_long_walk_no_digits(layout):
    x = torch.rand(1, 3, 257 * 257) * 0.01
    x[0, 0, 0], x[0, 1, :1024], x[0, 2] = 1e4, 1e4, x[0, 2] + 1e4
    x = x.view(1, 3, 257, 257).contiguous(memory_format=layout)
    mean, variance = x.new_zeros(2, 3)
    with emulated(multiprocessors=1):
        norm_act(x, Epilogue(mean, variance, batch_statistics=True, momentum=1))
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=2e-5, atol=0)


def test_an_outlier_in_the_first_channel_costs_the_layer_norm_no_digits():
    z = torch.rand(2, 2048, 2, 2).contiguous(memory_format=torch.channels_last) * 0.01
    z[:, 0] += 1e4 * torch.rand(2, 2, 2)
    ones, zeros = torch.ones(2048), torch.zeros(2048)
    with emulated():
        normed, _ = omrb_paths(z, Paths(Epilogue(), ones, zeros, 1e-6))
    assert error(normed, channel_layer_norm(z.double(), ones.double(), zeros.double(), 1e-6)) < 1e-5
