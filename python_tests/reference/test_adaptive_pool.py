import pytest
import torch
import torch.nn.functional as F

import mbaops
from mbaops.nn import DBASPP, MBAASPP
from mbaops.reference import adaptive_pool


@pytest.mark.parametrize("count", [1, 2, 3, 6, 17])
def test_the_exported_forms_equal_stock(monkeypatch, count):
    monkeypatch.setattr(adaptive_pool, "is_exporting", lambda: True)
    for size in range(1, 45):
        x, target = torch.randn(1, 2, size, 5), (count, 2)
        found = adaptive_pool.adaptive_max_pool(x, *target)
        assert torch.equal(found, F.adaptive_max_pool2d(x, target))
        found = adaptive_pool.adaptive_avg_pool(x, *target)
        torch.testing.assert_close(found, F.adaptive_avg_pool2d(x, target))


class OnMps(torch.Tensor):
    """A CPU tensor that claims to be on Apple's MPS, and pools only where that device can."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__.startswith("adaptive_"):
            x, (height, width) = args[:2]
            assert x.shape[2] % height == x.shape[3] % width == 0, "MPS cannot pool this"
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize("target", [(16, 16), (11, 4), (4, 11), (11, 3), (1, 1), (40, 66)])
def test_mps_gets_stocks_values_and_gradients_at_any_size(kind, target):
    x = torch.randn(2, 3, 33, 33, requires_grad=True)
    found = getattr(adaptive_pool, f"adaptive_{kind}_pool")(x.as_subclass(OnMps), *target)
    expected = getattr(F, f"adaptive_{kind}_pool2d")(x, target)
    results = [(out, *torch.autograd.grad(out.square().sum(), x)) for out in (found, expected)]
    torch.testing.assert_close(*results)


def test_the_modules_pool_only_as_mps_can():
    x = torch.randn(2, 4, 13, 11)
    narrow = {"branch_channels": 4, "pool_size": 5, "transformer_channels": 8}
    for module in (MBAASPP(4, 4, **narrow).eval(), DBASPP(4).eval()):
        with mbaops.use_reference():  # as on any device without kernels
            torch.testing.assert_close(module(x.as_subclass(OnMps)), module(x))
