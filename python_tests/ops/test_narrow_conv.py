import pytest
import torch

from mbaops import native
from mbaops.reference.activation import NONE
from mbaops.selection import explain, force
from python_tests.backends import use_backend
from python_tests.ops.contract import check, error, exact, prepare, run
from python_tests.ops.specs.narrow_conv import SPECS, arguments, narrow_conv2d

(SPEC,) = SPECS


@pytest.fixture(params=native.instruction_sets())
def backend(request):
    """These tests are of the CPU's kernels. Those of CUDA are in cuda/test_espnet.py."""
    with use_backend(request.param) as device:
        yield device


@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_spreads_through_the_maps_as_in_stock(backend, stride, transposed, corner):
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
    check(SPEC, arguments(*layer), torch.float64)


@pytest.mark.parametrize(
    "layer",
    [
        {"shape": (3, 9, 5, 129), "outs": 14, "transposed": True},
        {"shape": (1, 13, 14, 65), "outs": 8, "more": (2,), "size": (9, 64)},
        {"shape": (2, 21, 43, 128), "outs": 7, "more": (16,)},
    ],
    ids=["transposed", "cropped", "many strips"],
)
def test_winograd_strips_meet_at_their_edges(backend, layer):
    with force(narrow_conv="winograd"), explain() as decisions:
        check(SPEC, arguments(kernel=3, padding=1, activation=NONE, **layer), torch.float32)
    assert decisions[0].candidate == "winograd"


def test_a_transposed_1x1_makes_both_gradients_from_its_maps_in_place(backend):
    check(SPEC, arguments((2, 9, 16, 80), 6, 1, transposed=True, more=(4,)), torch.float64)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_output_too_large_for_the_cache(backend, stride):
    x = torch.randn(1, 2, 1000 // stride, 2080 // stride)
    weight = torch.randn(2, 4, stride, stride)
    expected = torch.nn.functional.conv_transpose2d(x, weight, stride=stride)
    assert error(narrow_conv2d(x, weight, stride, transposed=True), expected) < 1e-6
