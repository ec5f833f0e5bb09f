import pytest
import torch
import torch.nn.functional as F

from mbaops.data.layouts.layout import IGNORED
from mbaops.training.config import LOSSES
from mbaops.training.losses import Loss

WEIGHT = torch.tensor([0.5, 2.0, 1.0])


def labels(multilabel):
    return torch.randint(2, (2, 3, 8, 8)) if multilabel else torch.randint(3, (2, 8, 8))


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("name", LOSSES)
class TestEveryLoss:
    def test_all_ignored_gives_zero_and_zero_gradients(self, name, multilabel):
        logits = torch.randn(2, 3, 4, 4, requires_grad=True)
        loss = Loss([name], WEIGHT)(logits, labels(multilabel).fill_(IGNORED))
        loss.backward()
        assert loss == 0 and not logits.grad.any()

    def test_ignored_pixels_do_not_count(self, name, multilabel):
        logits, target, loss = torch.randn(2, 3, 8, 8), labels(multilabel), Loss([name], WEIGHT)
        target[..., 4:] = IGNORED
        torch.testing.assert_close(loss(logits, target), loss(logits[..., :4], target[..., :4]))

    def test_huge_half_logits_stay_finite(self, name, multilabel):
        logits = (torch.randn(2, 3, 4, 4).sign() * 6e4).half()
        assert Loss([name], WEIGHT)(logits, labels(multilabel)).isfinite()

    def test_a_perfect_prediction_costs_nothing(self, name, multilabel):
        target = labels(multilabel)
        planes = target if multilabel else F.one_hot(target).permute(0, 3, 1, 2)
        assert Loss([name])(planes * 60.0 - 30, target) < 1e-6


def test_cross_entropy_equals_torch_alone_and_in_a_sum():
    logits, target = torch.randn(2, 3, 4, 4), labels(False)
    target[:, ::2] = IGNORED
    expected = F.cross_entropy(F.interpolate(logits, (8, 8), mode="bilinear"), target, WEIGHT)
    torch.testing.assert_close(Loss(["cross_entropy"], WEIGHT)(logits, target), expected)
    torch.testing.assert_close(Loss(["cross_entropy"] * 2, WEIGHT)(logits, target), 2 * expected)


def test_multilabel_cross_entropy_is_binary():
    logits, target = torch.randn(2, 3, 8, 8), labels(True)
    expected = F.binary_cross_entropy_with_logits(logits, target.float())
    torch.testing.assert_close(Loss(["cross_entropy"])(logits, target), expected)


def test_known_values():
    right = torch.tensor([0.9, 0.5])
    logits, target = torch.stack([right, 1 - right]).log().view(1, 2, 1, 2), torch.zeros(1, 1, 2)
    expected = {
        "focal": (-right.log() * (1 - right) ** 2).mean(),
        "ohem": -right[1].log(),
        "dice": 1 - 2 * right.sum() / (right.sum() + 2),
    }
    for name, value in expected.items():
        torch.testing.assert_close(Loss([name])(logits, target.long()), value)
