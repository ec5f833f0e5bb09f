"""Holds a module's kernels to its own stock-PyTorch path."""

import copy
from contextlib import contextmanager

import torch
from torch import nn

import mbaops


def randomised(module):
    """The module in float64, with norms and slopes away from their neutral starting values."""
    for part in module.modules():
        if isinstance(part, (nn.BatchNorm2d, nn.PReLU)):
            for tensor in (*part.parameters(), *part.buffers()):
                if tensor.is_floating_point():
                    nn.init.uniform_(tensor, 0.5, 1.5)
    return module.double()


@contextmanager
def saved_storages():
    """Yields the memory that autograd keeps for the backward pass, other than parameters."""
    storages = {}

    def note(tensor):
        if not isinstance(tensor, nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield storages


def assert_paths_agree(module, x, definition=None):
    """In training with all gradients and running statistics, in evaluation, and frozen."""
    twin, x = copy.deepcopy(module), x.double().requires_grad_()
    definition = definition or (lambda module, x: module(x))
    out = module(x)
    with mbaops.use_reference():
        expected = definition(twin, x)
    torch.testing.assert_close(out, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(out, [x, *module.parameters()], grad),
        torch.autograd.grad(expected, [x, *twin.parameters()], grad),
    )
    for ours, stock in zip(module.buffers(), twin.buffers(), strict=True):
        torch.testing.assert_close(ours, stock)

    frozen = mbaops.freeze(module)
    with torch.no_grad():
        with mbaops.use_reference():
            expected = definition(twin.eval(), x)
            torch.testing.assert_close(frozen(x), expected)
        torch.testing.assert_close(module.eval()(x), expected)
        torch.testing.assert_close(frozen(x), expected)
    return out


def assert_second_gradients_agree(module, x):
    """The gradient of a gradient penalty."""

    def gradients():
        leaves = [x.double().requires_grad_(), *module.parameters()]
        (first,) = torch.autograd.grad(module(leaves[0]).sin().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(first.square().mean(), leaves)

    ours = gradients()
    with mbaops.use_reference():
        torch.testing.assert_close(ours, gradients())
