import pytest
import torch
import torch.nn.functional as F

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
