import pytest
import torch

from mbaops.ops import norm_act as op
from mbaops.reference.activation import PRELU, RELU
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.norm_act import norm_act as reference
from python_tests.ops.contract import check
from python_tests.ops.specs.norm_act import SPECS, arguments


@pytest.mark.parametrize(
    "shape", [(2, 3, 71, 123), (2, 5, 330, 331)], ids=["two runs", "many runs"]
)
def test_batch_statistics_over_long_planes(backend, shape):
    SPECS[0].require_kernel(backend)
    check(SPECS[0], arguments(shape, PRELU, training=True), torch.float64)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 19, 3, 5), (1, 2, 130, 131)], ids=str)
def test_statistics_alone(backend, layout, shape):
    x = (torch.randn(shape) + 3).to(backend, memory_format=layout)
    ours, stock = (Epilogue(*x.new_ones(2, shape[1]), batch_statistics=True) for _ in range(2))
    found = op.statistics(x, ours)
    torch.testing.assert_close(found[::-1], torch.var_mean(x, (0, 2, 3), correction=0))
    reference(x, stock)
    torch.testing.assert_close(ours[:2], stock[:2])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("first", [0, 3, 8])
def test_a_gradient_that_is_a_slice_of_channels(backend, layout, first):
    x = torch.randn(2, 8, 3, 4).to(backend, memory_format=layout).requires_grad_()
    grad = torch.randn(2, 24, 3, 4).to(backend, memory_format=layout)[:, first : first + 8]
    epilogue = Epilogue(activation=RELU, batch_statistics=True)
    outs = op.run([x], epilogue), reference(x, epilogue)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, grad) for out in outs))
