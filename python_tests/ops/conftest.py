import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

from mbaops.selection import force


@pytest.fixture(autouse=True)
def _kernels_on_tiny_maps():
    """The examples here are so small that these two ops would otherwise run stock PyTorch."""
    with force(norm_act="kernel", pyramid_max_pool="kernel"):
        yield


@pytest.fixture(autouse=True)
def _attention_with_every_derivative():
    """torch's fused attention has neither a second nor a forward-mode derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        yield
