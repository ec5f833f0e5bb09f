import pytest
import torch

from python_tests.ops.contract import check, exact, prepare, run
from python_tests.ops.specs.narrow_conv import SPECS, arguments

(SPEC,) = SPECS


@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_spreads_through_the_maps_as_in_stock(backend, stride, transposed, corner):
    SPEC.require_kernel(backend)
    given = arguments((2, 3, 19, 33), 7, 3, stride, 1, transposed)
    given["x"][0, 0, corner, corner] = float("nan")

    def poisoned(out):
        grad = torch.ones_like(out)
        grad[1, 0, corner, corner] = float("nan")
        return grad

    actual = run(SPEC, SPEC.op, prepare(SPEC, given, torch.float32), poisoned)
    expected = exact(SPEC, given, grad=poisoned)
    for name in ("output", "gradient of x[0]"):
        assert torch.equal(actual[name].isnan(), expected[name].isnan()), name


@pytest.mark.parametrize(
    "layer",
    [
        ((1, 131, 14, 290), 25, 3, 2, 1),
        ((1, 448, 31, 33), 64, 1),
        ((1, 21, 9, 530), 21, 2, 2, 0, True),
    ],
    ids=["strided", "pointwise", "transposed"],
)
def test_the_networks_widths_over_many_tiles(backend, layer):
    SPEC.require_kernel(backend)
    check(SPEC, arguments(*layer), torch.float64)
