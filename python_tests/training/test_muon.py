import torch

from mbaops.training.muon import Muon, orthogonalize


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
