import pytest
import torch

import mbaops
from python_tests.ops.contract import error


@pytest.mark.parametrize(
    ("width", "count"), [(512, 26_724_949), (256, 25_104_213), (128, 24_303_061)]
)
def test_parameter_counts(width, count):
    with torch.device("meta"):
        model = mbaops.create_model("mpfanet", 21, width=width)
    assert sum(p.numel() for p in model.parameters()) == count


def test_trains_and_freezes_at_any_size():
    model = mbaops.create_model("mpfanet", 4, backbone="resnet10t", width=128)
    x = torch.randn(1, 3, 41, 50)
    model(x).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    frozen = mbaops.freeze(model)
    assert frozen.logits(x).shape == (1, 4, 6, 7)
    with torch.no_grad(), mbaops.use_reference():
        expected = model.eval()(x)
    assert expected.shape == (1, 4, 41, 50)
    assert error(frozen(x), expected) < 1e-4
