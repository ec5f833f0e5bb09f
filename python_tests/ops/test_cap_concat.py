import pytest
import torch

from mbaops import ops, reference
from python_tests.ops.contract import CHANNELS_LAST, error


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=str)
def test_unaligned_branches_larger_than_the_cache(two_threads, layout):
    branches = [torch.rand(3, c, 47, 49).to(memory_format=layout) for c in (301, 3, 270)]
    leaves = [leaf.requires_grad_() for leaf in (torch.randn(3), *branches)]

    def results(home):
        out = home.cap_concat(branches, leaves[0])
        return [t.detach() for t in (out, *torch.autograd.grad(out, leaves, out))]

    for actual, expected in zip(results(ops), results(reference), strict=True):
        assert error(actual, expected) < 1e-5
