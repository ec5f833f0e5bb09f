from contextlib import nullcontext

import pytest
import torch

from mbaops.models import create_model
from mbaops.training.muon import Muon, orthogonalize
from python_tests.cuda.launches import Launches
from python_tests.emulator.library import emulated


def test_singular_values_end_near_one_and_directions_stay():
    for matrices in (torch.randn(3, 8, 40), torch.randn(3, 40, 8)):
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        core = u.mT @ orthogonalize(matrices) @ vh.mT
        values = core.diagonal(dim1=1, dim2=2)
        assert values.min() > 0.6 and values.max() < 1.25
        torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalize(torch.zeros(1, 3, 5)).any()


def test_mixing_weights_move_orthogonally_and_the_rest_as_in_adamw():
    mixing, depthwise = torch.zeros(4, 6, 3, 3), torch.zeros(4, 1, 3, 3)
    mixing.grad, depthwise.grad = torch.randn_like(mixing), torch.randn_like(depthwise)
    direction = orthogonalize(mixing.grad.view(1, 4, 54)).view_as(mixing)
    Muon([mixing, depthwise], lr=0.1).step()
    torch.testing.assert_close(mixing, -0.1 * 0.2 * 54**0.5 * direction)
    torch.testing.assert_close(depthwise, -0.1 * depthwise.grad.sign())


@pytest.mark.parametrize("back_end", [nullcontext, emulated], ids=["cpu", "gpu"])
def test_weights_that_share_a_batch_move_as_they_would_alone(back_end):
    shapes = [(4, 6, 3, 3), (9, 4, 1, 1), (4, 6, 3, 3), (5, 5), (30, 2, 2, 2), (3, 50_000)]
    together = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    together[0] = together[0].contiguous(memory_format=torch.channels_last)
    alone = [weight.clone() for weight in together]
    optimisers = [Muon(weights, lr=0.1) for weights in (together, *([w] for w in alone))]
    for _ in range(2):
        for first, second in zip(together, alone, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        with back_end():
            for optimiser in optimisers:
                optimiser.step()
    torch.testing.assert_close(together, alone, rtol=1e-10, atol=1e-10)
    for weight, state in optimisers[0].state.items():
        assert state.keys() == {"step", "momentum"} and state["momentum"].shape == weight.shape


def test_a_step_on_the_improved_espnet_takes_few_launches():
    weights = list(create_model("espnet_dbaspp", 21).parameters())
    optimiser = Muon(weights, fused=True)
    for _ in range(2):  # the first step makes the state
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        with emulated() as counters, Launches(counters) as launches:
            optimiser.step()
    assert len(launches.names) <= 60
