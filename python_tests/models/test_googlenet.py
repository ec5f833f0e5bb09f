import pytest
import torch

import mbaops
from mbaops import freeze
from mbaops.models import create_model


@pytest.mark.parametrize(
    ("aggregator", "parameters"),
    [
        ("none", 6_394_852),
        ("conv", 10_200_004),
        ("mrb", 36_995_220),
        ("overlap_cnn", 51_968_868),
        ("omrb", 40_811_348),
    ],
)
def test_parameter_count(aggregator, parameters):
    with torch.device("meta"):
        model = create_model("googlenet", 100, aggregator=aggregator)
    assert sum(p.numel() for p in model.parameters()) == parameters


def test_it_trains_and_its_frozen_copy_matches_the_reference():
    model, x = create_model("googlenet", 7), torch.randn(2, 3, 32, 32)
    model(x).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    with torch.no_grad(), mbaops.use_reference():
        expected = model.eval()(x)
    assert expected.shape == (2, 7)
    assert (freeze(model)(x) - expected).norm() < 1e-4 * expected.norm()
