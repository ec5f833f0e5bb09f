import pytest
import torch
import torch.nn.functional as F

from mbaops.benchmarks.timing import peak_bytes
from mbaops.data.layouts.layout import IGNORED
from mbaops.selection.backend import on_cpu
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
    torch.testing.assert_close(Loss(["0.5 * cross_entropy"], WEIGHT)(logits, target), expected / 2)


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


def by_definition(name, resized, target, smoothing):
    """A loss from the full-size logits, by picking out the labelled pixels."""
    logits, truth = resized.permute(0, 2, 3, 1)[target != IGNORED], target[target != IGNORED]
    probabilities, own = logits.softmax(1), F.one_hot(truth, 3)
    if name == "dice":
        scores = 2 * (probabilities * own).sum(0) / (probabilities + own).sum(0)
        return 1 - scores.mean()
    right, weights = (probabilities * own).sum(1), WEIGHT[truth]
    losses = F.cross_entropy(logits, truth, WEIGHT, reduction="none", label_smoothing=smoothing)
    if name == "ohem":
        hard = (right < 0.7) | (right <= right.kthvalue(len(right) // 16).values)
        losses, weights = losses[hard], weights[hard]
    return (losses * (1 - right) ** 2 if name == "focal" else losses).sum() / weights.sum()


@pytest.mark.parametrize(("aligned", "smoothing"), [(False, 0), (True, 0.1)])
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_are_those_of_the_full_size_logits(backend, name, aligned, smoothing):
    logits, target = (3 * torch.randn(2, 3, 5, 6)).requires_grad_(), torch.randint(3, (2, 19, 24))
    target[:, ::3] = IGNORED
    resized = F.interpolate(logits, (19, 24), mode="bilinear", align_corners=aligned)
    expected = by_definition(name, resized, target, smoothing)
    criterion = Loss([name], WEIGHT, align_corners=aligned, label_smoothing=smoothing).to(backend)
    loss = criterion(logits.to(backend), target.to(backend)).cpu()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*[torch.autograd.grad(out, logits) for out in (loss, expected)])


def test_multilabel_smoothing_and_aligned_corners():
    logits, target = torch.randn(2, 3, 4, 4), labels(True)
    resized = F.interpolate(logits, (8, 8), mode="bilinear", align_corners=True)
    expected = F.binary_cross_entropy_with_logits(resized, 0.8 * target + 0.1)
    loss = Loss(["cross_entropy"], align_corners=True, label_smoothing=0.2)(logits, target)
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("name", LOSSES)
def test_no_loss_holds_full_size_logits(name):
    logits = torch.randn(2, 40, 16, 16, requires_grad=True)
    target, loss = torch.randint(40, (2, 128, 128)), Loss([name], torch.rand(40))
    held = peak_bytes(lambda: loss(logits, target).backward())
    assert logits.nbytes <= held < 40 * target.numel() * 4 / 3


@pytest.mark.parametrize("name", LOSSES)
def test_no_loss_reads_a_value_on_the_host(name):
    """A meta tensor has no values, so whatever would stall a GPU raises an error."""
    logits = torch.empty(2, 3, 4, 4, device="meta", requires_grad=True)
    Loss([name], WEIGHT).to("meta")(logits, labels(False).to("meta")).backward()
    assert logits.grad.shape == logits.shape


@pytest.mark.parametrize("name", LOSSES)
def test_a_label_that_is_no_class_raises_or_on_a_gpu_gives_nan(backend, name):
    logits, target = torch.randn(2, 3, 4, 4, device=backend), labels(False).to(backend)
    target[0, 0, 0], loss = 3, Loss([name], WEIGHT).to(backend)
    if on_cpu(logits):
        with pytest.raises(ValueError, match=r"classes from 0 to 2 .* got 3"):
            loss(logits, target)
    else:
        assert loss(logits, target).isnan()
