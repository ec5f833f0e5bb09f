"""The CUDA norm kernels where summing in fp32 could lose digits, and with a dropout mask."""

import pytest
import torch

from mbaops.ops.norm_act import norm_act
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.omrb import channel_layer_norm
from python_tests.backends import BACKENDS
from python_tests.ops.contract import CHANNELS_LAST, error

CUDA_BACKENDS = [name for name in BACKENDS if name.startswith(("emulator", "gpu"))]
pytestmark = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_batch_variance_beside_a_large_mean_and_an_outlier(backend, layout):
    x = (1000 + torch.randn(3, 4, 61, 67)).to(backend, memory_format=layout)
    x[0, 1, 0, 0] = 0
    mean, variance = x.new_zeros(2, 4)
    norm_act(x, Epilogue(mean, variance, batch_statistics=True, momentum=1))
    expected = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close((variance.double(), mean.double()), expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("channels", [136, 37])
def test_omrb_paths_with_dropout_and_a_large_mean(backend, channels):
    z, *grads = torch.randn(3, 2, channels, 9, 9, device=backend)
    z, keep = z + 100, 2.0 * (torch.rand_like(z) < 0.5)
    affine = torch.randn(4, channels, device=backend)
    affine[3] = -100 * affine[2]
    actual = [
        *torch.ops.mbaops.omrb_forward(z, keep, affine, 1e-6),
        *torch.ops.mbaops.omrb_backward(*grads, z, keep, affine, 1e-6),
    ]
    z, affine = z.double().requires_grad_(), affine.double().requires_grad_()
    scale, shift = affine[2:, :, None, None]
    paths = channel_layer_norm(z, *affine[:2], 1e-6), (z * scale + shift).relu() * keep
    expected = [*paths, *torch.autograd.grad(paths, [z, affine], [g.double() for g in grads])]
    for found, wanted in zip(actual, expected, strict=True):
        assert error(found, wanted.detach()) < 2e-5
