import pytest

from mbaops.selection import force


@pytest.fixture(autouse=True)
def _kernels_on_tiny_maps():
    """The examples here are so small that these two ops would otherwise run stock PyTorch."""
    with force(norm_act="kernel", pyramid_max_pool="kernel"):
        yield
