import pytest
import torch

import mbaops
from mbaops.benchmarks.timing import peak_bytes
from python_tests.ops.contract import CHANNELS_LAST, check
from python_tests.ops.specs.carafe import SPECS, arguments

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=str)


@layouts
@pytest.mark.parametrize("carafe", [mbaops.ops.carafe, mbaops.reference.carafe])
def test_matches_mmcv(shared_data, backend, layout, carafe):
    def read(name, *shape):
        data = bytearray((shared_data / "carafe" / f"carafe_{name}.bin").read_bytes())
        return (
            torch.frombuffer(data, dtype=torch.float32)
            .view(shape)
            .to(backend, memory_format=layout)
        )

    x, masks = (
        read("feat", 2, 64, 3, 3).requires_grad_(),
        read("mask", 2, 100, 6, 6).requires_grad_(),
    )
    out = carafe(x, masks, 5, 4, 2)
    out.sum().backward()
    for actual, name in [(out, "output"), (x.grad, "feat_grad"), (masks.grad, "mask_grad")]:
        torch.testing.assert_close(actual, read(name, *actual.shape), rtol=1e-5, atol=1e-5)


def test_reference_follows_the_formula():
    x, masks = torch.randn(1, 4, 3, 4), torch.randn(1, 18, 6, 8)
    out = mbaops.reference.carafe(x, masks, 3, 2, 2)
    for c, y, z in [(0, 0, 0), (3, 5, 7), (2, 3, 2)]:
        expected = sum(
            masks[0, c // 2 * 9 + 3 * i + j, y, z] * x[0, c, y // 2 + i - 1, z // 2 + j - 1]
            for i in range(3)
            for j in range(3)
            if 0 <= y // 2 + i - 1 < 3 and 0 <= z // 2 + j - 1 < 4
        )
        torch.testing.assert_close(out[0, c, y, z], expected)


@layouts
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
@pytest.mark.parametrize(
    "geometry",
    [
        ((1, 50, 13, 90), 5, 1, 2),
        ((1, 96, 5, 50), 7, 2, 3),
        ((1, 18, 13, 101), 5, 3, 2),
        ((1, 35, 13, 77), 5, 1, 1),
        ((1, 2, 70_000, 1), 3, 1, 1),
        ((70_000, 2, 1, 1), 3, 1, 1),
        ((1, 2, 4, 40), 11, 1, 3),
    ],
    ids=["strips", "in place", "narrow groups", "scale 1", "rows", "images", "window"],
)
def test_large_cases_on_two_threads(two_threads, spec, layout, geometry):
    check(spec, arguments(spec.batched[1], *geometry), torch.float32, "cpu", layout)


def test_extreme_logits_give_finite_masks(backend):
    x, logits = torch.randn(1, 4, 5, 5), 3e4 * torch.randn(1, 36, 5, 5)
    logits[:, :4] = -torch.inf
    out = mbaops.ops.carafe_from_logits(x.to(backend), logits.to(backend), 3)
    torch.testing.assert_close(out.cpu(), mbaops.reference.carafe_from_logits(x, logits, 3))


@layouts
def test_holds_no_large_temporary(layout):
    x = torch.randn(2, 128, 40, 64).to(memory_format=layout).requires_grad_()
    logits, grad = torch.randn(2, 100, 40, 64, requires_grad=True), torch.randn(2, 128, 80, 128)
    grad = grad.to(memory_format=layout)
    held = peak_bytes(lambda: mbaops.ops.carafe_from_logits(x, logits, 5).backward(grad))
    assert 0 <= held - (grad.nbytes + x.nbytes + logits.nbytes) < grad.nbytes / 2


def test_a_window_far_larger_than_the_map_takes_little_memory():
    x, masks = torch.randn(1, 1, 1, 1), torch.randn(1, 21 * 21, 1, 1, requires_grad=True)
    held = peak_bytes(lambda: mbaops.ops.carafe(x, masks, 21, 1, 1).backward())
    assert held < 20 * masks.nbytes
