"""The host twins of mma.sync and ldmatrix follow the PTX manual.

The formulas are those of its sections "Matrix Fragments for mma.m16n8k16 with floating point type"
and "Matrix Fragments for mma.m16n8k8", for element i of the lane 4 * group + member.
"""

import ctypes

import pytest
import torch

from python_tests.emulator.library import load

DTYPE_CODES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 3}


def half_a(group, member, i):
    return group if i in (0, 1, 4, 5) else group + 8, 2 * member + (i & 1) + (8 if i >= 4 else 0)


def half_b(group, member, i):
    return 2 * member + (i & 1) + (8 if i >= 2 else 0), group


def tf32_a(group, member, i):
    return group if i in (0, 2) else group + 8, member if i in (0, 1) else member + 4


def tf32_b(group, member, i):
    return member if i == 0 else member + 4, group


def accumulator(group, member, i):
    return group if i < 2 else group + 8, 2 * member + (i & 1)


def fragments(matrix, layout):
    places = [
        layout(lane >> 2, lane % 4, i) for lane in range(32) for i in range(matrix.numel() // 32)
    ]
    assert len(set(places)) == matrix.numel()
    return matrix[tuple(torch.tensor(places).T)].view(32, -1)


def pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


@pytest.mark.parametrize("dtype", DTYPE_CODES, ids=str)
def test_mma(dtype):
    depth, a_layout, b_layout = (8, tf32_a, tf32_b) if dtype.itemsize == 4 else (16, half_a, half_b)
    a, b, c = (
        torch.randint(-99, 99, shape).float() for shape in [(16, depth), (depth, 8), (16, 8)]
    )
    # Tensor cores ignore the low 13 bits of a TF32 operand, and the half types round them away.
    operands = [fragments((a * 1.0001).to(dtype), a_layout), fragments(b.to(dtype), b_layout)]
    sums = fragments(c, accumulator)
    load().run_mma(DTYPE_CODES[dtype], *pointers(*operands, sums))
    assert torch.equal(sums, fragments(a @ b + c, accumulator))


def test_ldmatrix():
    """Lanes 8i to 8i + 7 name the rows of matrix i; each four lanes then receive one row."""
    memory = torch.arange(32 * 8, dtype=torch.int16).view(32, 8)
    rows = torch.randperm(32, dtype=torch.int32)
    received = torch.empty(32, 4, 2, dtype=torch.int16)
    load().run_ldmatrix(*pointers(memory, rows, received))
    for i, matrix in enumerate(memory[rows].view(4, 8, 8)):
        expected = fragments(matrix, lambda group, member, i: (group, 2 * member + i))
        assert torch.equal(received[:, i], expected)
