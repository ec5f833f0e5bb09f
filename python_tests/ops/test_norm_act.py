import pytest
import torch

from mbaops.reference.activation import PRELU
from python_tests.ops.contract import check
from python_tests.ops.specs.norm_act import SPECS, arguments


@pytest.mark.parametrize(
    "shape", [(2, 3, 71, 123), (2, 5, 330, 331)], ids=["two runs", "many runs"]
)
def test_batch_statistics_over_long_planes(backend, shape):
    SPECS[0].require_kernel(backend)
    check(SPECS[0], arguments(shape, PRELU, training=True), torch.float64)
