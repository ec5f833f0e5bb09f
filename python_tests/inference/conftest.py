import numpy as np
import pytest
import torch
from torch import nn

from mbaops.models import ModelConfig, Preprocessing


class BrightestChannel(nn.Module):
    """Output c is the input's channel c, so that the right prediction is known."""

    def __init__(self, **config):
        super().__init__()
        options = {name: config.pop(name, None) for name in ("size", "value_range")}
        plain = Preprocessing((0.5,) * 3, (1,) * 3, **options)
        self.config = ModelConfig("toy", 3, **{"preprocessing": plain, **config})

    def forward(self, x):
        return x.mean((2, 3)) if self.config.task == "classification" else x.clone()


@pytest.fixture
def toy():
    return BrightestChannel


@pytest.fixture
def scene():
    """Makes (image, mask): random pixels, each of pure red, green or blue."""

    def make(height=21, width=30):
        mask = torch.randint(3, (height, width)).numpy().astype(np.uint8)
        return np.eye(3, dtype=np.uint8)[mask] * 255, mask

    return make
