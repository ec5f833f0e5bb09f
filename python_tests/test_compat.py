"""Results stay right when torch drops a private name that mbaops reads."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import mbaops
from mbaops import _compat

SCRIPT = """
import copy, torch, torch.utils.flop_counter
hidden = [
    (torch._C, "_is_tracing"),
    (torch._C._functorch, "is_legacy_batchedtensor"),
    (torch.cpu, "_is_avx512_bf16_supported"),
    (torch._C, "_are_functorch_transforms_active"),
][: %d]
originals = [getattr(*entry) for entry in hidden]
for entry in hidden:
    delattr(*entry)
import mbaops.nn
for entry, original in zip(hidden, originals):
    setattr(*entry, original)  # torch itself still needs them
del torch._foreach_lerp_

block, x = mbaops.nn.ESP(10).double(), torch.randn(2, 10, 9, 33).double().requires_grad_()
twin = copy.deepcopy(block)
results = lambda m: (out := m(x), torch.autograd.grad(out.square().sum(), x), m.state_dict())
with mbaops.use_reference():
    expected = results(twin)
torch.testing.assert_close(results(block), expected)
"""


@pytest.mark.parametrize("count", [3, 4], ids=["on the kernels", "on the reference"])
def test_a_block_trains_without_them(count):
    subprocess.run([sys.executable, "-c", SCRIPT % count], check=True)


def test_without_the_hook_tables_every_layer_is_called(monkeypatch):
    layer = nn.ReLU()
    del layer._backward_pre_hooks
    assert _compat.is_hooked(layer)
    monkeypatch.setattr(_compat, "_GLOBAL_HOOKS", [True])
    block, x = mbaops.nn.MRB(4), torch.randn(1, 4, 5, 5)
    expected = mbaops.reference.mrb(x, *block.parameters())
    torch.testing.assert_close(block(x), expected)
