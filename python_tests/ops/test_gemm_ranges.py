"""Products of operands that differ widely in size, which a paired product has to rescale."""

import pytest
import torch

from mbaops import native
from mbaops.ops.linear import matmul
from mbaops.selection import explain, force

ROWS, COLS, DEPTH = 243, 203, 250


@pytest.fixture(params=["rows", "columns"])
def product(request, backend):
    """`a @ b` by the paired kernel, with `a` contiguous along either axis."""
    if backend != "cpu" or "gemm" not in native.backends["cpu"].kernels:
        pytest.skip("this back end leaves matrix products to stock PyTorch")
    with force(matmul="gemm_paired"), explain() as decisions:
        yield lambda a, b: matmul(a.T.contiguous().T if request.param == "columns" else a, b)
    assert {decision.candidate for decision in decisions} == {"gemm_paired"}


@pytest.fixture
def operands():
    return torch.randn(ROWS, DEPTH), torch.randn(DEPTH, COLS)


def worst(found, a, b, dim):
    """The largest relative error of a row (dim 1) or of a column (dim 0)."""
    expected = a.double() @ b.double()
    return ((found - expected).norm(dim=dim) / expected.norm(dim=dim)).max()


def test_each_row_and_column_keeps_its_own_precision(product, operands):
    a, b = operands
    rows = a.abs() * torch.logspace(-30, 30, ROWS)[:, None]
    assert worst(product(rows, b), rows, b, 1) < 3e-6
    columns = b * torch.logspace(-12, 30, COLS)
    assert worst(product(a, columns), a, columns, 0) < 3e-6


@pytest.mark.parametrize("ratio", [10, 30, 100, 1e3, 1e6])
@pytest.mark.parametrize("channels", [1, DEPTH // 2])
def test_large_inputs_that_meet_small_weights(product, operands, ratio, channels):
    a, b = operands
    a[:, :channels] *= ratio
    b[:channels] /= ratio
    assert worst(product(a, b), a, b, 1) < 3e-5


def test_a_large_weight_on_a_dead_input(product, operands):
    a, b = operands
    a[:, 3], b[3, 70] = 0, 1e7
    assert worst(product(a, b), a, b, 1) < 3e-6


def test_zeros_stay_exact(product, operands):
    a, b = operands
    a[17], b[:, 40] = 0, 0
    found = product(a, b)
    assert not found[17].any() and not found[:, 40].any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_reaches_its_own_row_or_column_alone(product, operands, poison):
    a, b = operands
    clean = product(a, b)
    a[17, 5] = poison
    found = product(a, b)
    assert torch.equal(found[:17], clean[:17]) and torch.equal(found[18:], clean[18:])
    b[100, 40], a[3] = poison, 0
    torch.testing.assert_close(product(a, b), a @ b, rtol=1e-4, atol=1e-3, equal_nan=True)
