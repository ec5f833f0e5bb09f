import pickle

import pytest
import torch
from torch import nn

from mbaops.benchmarks.patched import compare_patched
from mbaops.errors import InputError


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU())

    def forward(self, x):
        return {"out": self.body(x), "aux": [x.mean(), None]}


def test_a_users_model_is_timed_and_left_as_it_was():
    model = TwoOutputs()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    result = compare_patched(model, torch.randn(2, 8, 9, 9), seconds=0)
    assert set(result.report.replaced) == {"body", "body.0"}
    assert result.difference < 1e-5
    assert list(result.timings) == ["forward", "train"] and "speedup" in str(result)
    assert all(timing.patched_ms > 0 < timing.patched_mb for timing in result.timings.values())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and b"mbaops" not in pickle.dumps(model.body)
    with pytest.raises(InputError, match="inputs as tensors"):
        compare_patched(model, (2, 8, 9, 9))
