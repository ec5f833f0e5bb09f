import pytest
import torch

from mbaops import native
from mbaops.selection import explain, force
from python_tests.ops.contract import check, error, exact, prepare, run
from python_tests.ops.specs.esp_pyramid import SPECS, add_epilogue, arguments

PLAIN, WITH_EPILOGUE, _ = SPECS
arms = pytest.mark.parametrize("separable", [False, True], ids=["dense", "separable"])


@arms
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_half_types_with_an_epilogue_are_as_accurate_as_stock(backend, separable, dtype):
    WITH_EPILOGUE.require_kernel(backend)
    given = add_epilogue(arguments((2, 7, 18, 21), separable, 2), training=True)
    given["slope"] = 1 + given["slope"] / 100  # at a sharp kink, single roundings decide the error

    def fresh():
        return prepare(WITH_EPILOGUE, given, dtype, backend)

    expected = exact(WITH_EPILOGUE, fresh())
    ours, stock = (
        run(WITH_EPILOGUE, f, fresh()) for f in (WITH_EPILOGUE.op, WITH_EPILOGUE.reference)
    )
    for kind in ("output", "gradient of x", "gradient of residual", "gradient of weights"):
        joined = [
            torch.cat([value.flatten() for name, value in found.items() if name.startswith(kind)])
            for found in (ours, stock, expected)
        ]
        assert error(joined[0], joined[2]) <= error(joined[1], joined[2]), kind

    given["training"] = False
    with torch.no_grad():
        fused = WITH_EPILOGUE.op(**fresh())
        expected = WITH_EPILOGUE.reference(**prepare(WITH_EPILOGUE, fresh(), torch.float64))
    assert error(fused, expected) <= torch.finfo(dtype).eps / 2


@arms
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_spreads_through_the_maps_as_in_stock(backend, separable, corner):
    PLAIN.require_kernel(backend)
    given = arguments((2, 3, 19, 33), separable, 2)
    given["x"][0, 0, corner, corner] = float("nan")

    def poisoned(out):
        grad = torch.ones_like(out)
        grad[1, -1, corner, corner] = float("nan")
        return grad

    with force(esp_pyramid="winograd"):  # where it can run, a NaN spoils its whole tile
        actual = run(PLAIN, PLAIN.op, prepare(PLAIN, given, torch.float32, backend), poisoned)
    expected = exact(PLAIN, given, grad=poisoned)
    for name in ("output", "gradient of x[0]"):
        assert torch.equal(actual[name].isnan().cpu(), expected[name].isnan()), name


@pytest.mark.parametrize("shape", [(1, 2, 100, 21), (3, 3, 35, 9), (1, 2, 17, 300)], ids=str)
def test_the_separable_gradient_joins_its_stripes(backend, shape):
    PLAIN.require_kernel(backend)
    check(PLAIN, arguments(shape, True, 1), torch.float64, backend)


@pytest.mark.parametrize("shape", [(2, 7, 45, 60), (1, 3, 70, 141), (1, 2, 9, 67)], ids=str)
def test_winograd_strips_of_every_dilation_meet_at_their_edges(backend, shape):
    if "esp_pyramid_winograd_forward" not in native.backends[backend].kernels:
        pytest.skip("only the CPU has this kernel")
    with force(esp_pyramid="winograd"), explain() as decisions:
        check(PLAIN, arguments(shape, False, 1), torch.float32, backend)
    assert decisions[0].candidate == "winograd"
