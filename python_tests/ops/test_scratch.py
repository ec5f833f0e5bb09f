"""The memory that a kernel takes does not grow with the number of threads."""

import pytest
import torch

from mbaops.benchmarks.timing import peak_bytes
from mbaops.selection import force
from python_tests.ops.contract import CHANNELS_LAST
from python_tests.ops.specs.dense_conv import dense_conv2d


@pytest.mark.parametrize(("name", "kernel"), [("winograd", 3), ("per_tap", 3), ("gemm", 1)])
def test_a_convolution_on_64_threads(two_threads, name, kernel):
    x = torch.randn(1, 256, 96, 96).contiguous(memory_format=CHANNELS_LAST)
    weight = torch.randn(256, 256, kernel, kernel)
    torch.set_num_threads(64)
    with force(dense_conv=name):
        peak = peak_bytes(lambda: dense_conv2d(x, weight, padding=kernel // 2))
    tensors = 2 * x.nbytes + weight.nbytes
    assert x.nbytes <= peak <= x.nbytes + 2 * (tensors + (16 << 20))
