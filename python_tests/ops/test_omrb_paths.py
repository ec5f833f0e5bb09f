"""The OMRB's dropout, which the kernels draw from a seed, and its norms beside a large mean."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mbaops.ops.omrb import omrb_paths
from mbaops.reference.dropout import seeded_dropout
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.omrb import Paths
from mbaops.reference.omrb import omrb_paths as reference_paths
from python_tests.ops.contract import CHANNELS_LAST, error


def dropped(z, probability=0.25):
    """The dropout of a positive map."""
    ones = z.new_ones(z.shape[1]).detach()
    return omrb_paths(z, Paths(Epilogue(), ones, 0 * ones, 1e-6, probability))[1]


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("channels", "dtype", "batch_statistics", "limit"),
    [
        (136, torch.float32, True, 2e-5),
        (37, torch.float32, False, 2e-5),
        (259, torch.float32, True, 2e-5),
        (7, torch.float64, True, 1e-11),
        (40, torch.bfloat16, False, 2**-8),
        (264, torch.float16, True, 2**-11),
    ],
)
def test_dropout_and_a_large_mean(backend, layout, channels, dtype, batch_statistics, limit):
    z, *grads = torch.randn(3, 2, channels, 5, 9).to(dtype)
    z, vectors = (z + 100).contiguous(memory_format=layout), torch.randn(5, channels)

    def results(function, device, dtype):
        wide = torch.promote_types(dtype, torch.float32)
        leaves = [z.to(device, dtype), *vectors.to(device, wide)]
        x, weight, bias, ln_weight, ln_bias, offset = [t.detach().requires_grad_() for t in leaves]
        running = [torch.full((channels,), v, dtype=wide, device=device) for v in (100, 2)]
        norm = Epilogue(*running, weight, bias, batch_statistics=batch_statistics)
        seed = torch.tensor([2**62 - 5], device=device)
        outs = function(x, Paths(norm, ln_weight, ln_bias, 1e-6, 0.3, offset, seed))
        inputs = x, weight, bias, ln_weight, ln_bias, offset
        upstream = [grad.to(device, dtype) for grad in grads]
        return *outs, *running, *torch.autograd.grad(outs, inputs, upstream)

    expected = results(reference_paths, "cpu", torch.float64)
    for found, wanted in zip(results(omrb_paths, backend, dtype), expected, strict=True):
        assert error(found.detach(), wanted.detach()) < limit


def test_draws_are_uniform_and_independent():
    ones = torch.ones(4, 62, 32, 32)
    first, second = (seeded_dropout(ones, 0.25, torch.tensor([seed])) - 1 for seed in (0, 1))
    assert first.unique().tolist() == pytest.approx([-1, 1 / 3])
    # These limits are five standard deviations. A value's own is the root of 1/3.
    assert first.mean((0, 2, 3)).abs().max() < 5 * (3 * 4096) ** -0.5
    for other in (second, *(first.roll(1, dim) for dim in range(4)), first.roll(4, 1)):
        assert (first * other).mean().abs() < 5 / 3 * ones.numel() ** -0.5


def test_dropout_follows_torchs_generator(backend):
    z = torch.ones(2, 8, 5, 5, device=backend)
    torch.manual_seed(1)
    first, second = dropped(z), dropped(z)
    torch.manual_seed(1)
    assert torch.equal(dropped(z), first) and not torch.equal(first, second)
    assert not dropped(z, 1).any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda z: checkpoint(f, z, use_reentrant=False),
        lambda f: lambda z: checkpoint(f, z, use_reentrant=True),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
    ids=["checkpoint", "reentrant", "compiled"],
)
def test_each_call_has_a_new_mask_and_its_gradient_the_same(wrap):
    function, outs = wrap(dropped), []
    for _ in range(2):
        z = torch.ones(2, 8, 5, 5, requires_grad=True)
        outs.append(function(z))
        outs[-1].sum().backward()
        assert torch.equal(z.grad, outs[-1])
    assert not torch.equal(*outs)


def test_a_gradient_that_is_differentiable_has_the_same_mask(backend):
    z = torch.ones(2, 7, 5, 5, device=backend, requires_grad=True)
    out = dropped(z)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), z, create_graph=True)[0], out)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_replay_of_a_cuda_graph_has_a_new_mask():
    z = torch.ones(2, 8, 5, 5, device="cuda")
    dropped(z)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = dropped(z)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert first.any() and not torch.equal(first, out)
