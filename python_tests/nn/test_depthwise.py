import copy
import pickle

import torch

import mbaops
from mbaops.nn import DepthwiseConv2d


def test_stands_in_for_conv2d():
    stock, ours = torch.nn.Conv2d(6, 6, 3, 2, 3, 3, groups=6), DepthwiseConv2d(6, 3, 2, 3, 3)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 6, 11, 13)
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), mbaops.freeze(ours)):
        torch.testing.assert_close(twin(x), stock(x))


def test_per_sample_gradients_with_torch_func():
    conv, x = DepthwiseConv2d(4, 3, padding=1), torch.randn(3, 4, 5, 5)
    gradients = torch.vmap(torch.func.grad(lambda image: conv(image).square().sum()))(x)
    (expected,) = torch.autograd.grad(conv(x.requires_grad_()).square().sum(), x)
    torch.testing.assert_close(gradients, expected)
