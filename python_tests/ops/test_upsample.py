from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from mbaops import reference
from mbaops.benchmarks.timing import peak_bytes
from mbaops.nn import UpsampleCrossEntropy
from mbaops.ops import upsample_argmax, upsample_cross_entropy
from mbaops.selection.backend import on_cpu
from python_tests.ops.contract import CHANNELS_LAST, check, error
from python_tests.ops.specs.upsample import (
    ARGMAX,
    PIXEL_LOSSES,
    SPECS,
    argmax_arguments,
    loss_arguments,
    sums_arguments,
)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_combination_of_options_equals_torch(backend, reduction):
    logits = torch.randn(2, 5, 6, 7, device=backend, requires_grad=True)
    target = torch.randint(5, (2, 24, 28), device=backend)
    target[:, ::2] = 255
    weights = None, torch.rand(5, device=backend)
    for weight, smoothing, aligned in product(weights, (0, 0.1, 1), (False, True)):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        resized = F.interpolate(logits, (24, 28), mode="bilinear", align_corners=aligned)
        expected = F.cross_entropy(resized, target, weight, ignore_index=255, **options)
        module = UpsampleCrossEntropy(weight, **options, align_corners=aligned)
        loss, grad = module(logits, target.byte()), torch.rand_like(expected)
        torch.testing.assert_close(loss, expected)
        grads = [torch.autograd.grad(out, logits, grad)[0] for out in (loss, expected)]
        assert error(*grads) < 1e-5


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (6, 1), (6, 7), (21, 3)], ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 6, 7), (2, 3, 1, 1)], ids=str)
def test_aligned_corners_on_axes_of_one_pixel_or_of_equal_size(backend, shape, size):
    arguments = loss_arguments(shape, size, reduction="none", align_corners=True)
    arguments["target"].clamp_(max=2)
    check(PIXEL_LOSSES, arguments, torch.float32, backend)
    check(ARGMAX, argmax_arguments(shape, size, align_corners=True), torch.float32, backend)


def test_the_module_keeps_its_weight_as_a_buffer_and_checks_its_options():
    module = UpsampleCrossEntropy(torch.ones(3), 0).double()
    assert module.state_dict()["weight"].dtype == torch.float64 and not list(module.parameters())
    assert module(torch.randn(1, 3, 2, 2), torch.zeros(1, 4, 4).long()) == 0
    with pytest.raises(ValueError, match="UpsampleCrossEntropy: reduction must be"):
        UpsampleCrossEntropy(reduction="avg")


@pytest.mark.parametrize("loss_of", [upsample_cross_entropy, reference.upsample_cross_entropy])
def test_a_mean_without_any_weight_is_zero(backend, loss_of):
    logits = torch.randn(1, 2, 4, 4, device=backend, requires_grad=True)
    target, weight = torch.zeros(1, 8, 8, device=backend).long(), torch.arange(2.0, device=backend)
    loss = loss_of(logits, target, weight, label_smoothing=0.1)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


@pytest.mark.parametrize("loss_of", [upsample_cross_entropy, reference.upsample_cross_entropy])
def test_all_labels_ignored(backend, loss_of):
    logits = torch.randn(2, 3, 4, 4, device=backend, requires_grad=True)
    loss = loss_of(logits, torch.full((2, 8, 8), 255, device=backend))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_float16_logits_near_their_limit(backend):
    logits = (6e4 * torch.randn(1, 4, 5, 5, device=backend).sign()).half().requires_grad_()
    target = torch.randint(4, (1, 20, 20), device=backend)
    loss = upsample_cross_entropy(logits, target)
    loss.backward()
    torch.testing.assert_close(
        loss, reference.upsample_cross_entropy(logits, target), rtol=1e-4, atol=0
    )
    assert logits.grad.isfinite().all()


def test_argmax_takes_the_first_of_equal_or_nan_logits(backend):
    logits = torch.tensor([[1, 2, 2], [torch.nan, 5, torch.nan], [0, torch.nan, 9]]).T
    labels = upsample_argmax(logits.reshape(3, 3, 1, 1).transpose(0, 1).to(backend), (2, 3))
    assert labels[:, 1, 2].tolist() == [1, 0, 1]


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=str)
@pytest.mark.parametrize("size", [(270, 190), (70, 50), (33, 20)], ids=str)
def test_many_bands_on_two_threads(two_threads, layout, size):
    per_pixel = partial(loss_arguments, reduction="none", label_smoothing=0.1, align_corners=True)
    makers = loss_arguments, per_pixel, sums_arguments, argmax_arguments
    for spec, arguments in zip(SPECS, makers, strict=True):
        check(spec, arguments((3, 19, 70, 50), size), torch.float32, "cpu", layout)


def test_the_loss_never_holds_full_size_logits():
    logits, target = (
        torch.randn(2, 21, 65, 65, requires_grad=True),
        torch.randint(21, (2, 257, 257)),
    )
    held = peak_bytes(lambda: upsample_cross_entropy(logits, target).backward())
    assert logits.nbytes <= held < 21 * target.numel() * 4 / 4


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nothing_trains_on_a_label_that_is_no_class(backend, reduction, compiled):
    logits = torch.randn(1, 3, 4, 4, device=backend, requires_grad=True)
    target = torch.randint(3, (1, 8, 8), device=backend)
    target[0, 2, 5] = 7
    loss_of = partial(upsample_cross_entropy, reduction=reduction)
    if compiled:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    if on_cpu(logits):
        with pytest.raises(ValueError, match=r"classes from 0 to 2 .* got 7"):
            loss_of(logits, target)
    else:
        loss = loss_of(logits, target).sum()
        loss.backward()
        assert loss.isnan() and logits.grad.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("stray", [1 + 2**32, 255 - 2**32, 2**31, -1, -(2**63)])
def test_a_label_is_judged_by_all_of_its_64_bits(dtype, stray):
    logits, target = torch.randn(1, 3, 4, 5, dtype=dtype), torch.randint(3, (1, 8, 19))
    target[0, 2, 5] = target[0, 7, 18] = stray
    with pytest.raises(ValueError, match=f"got {stray}"):
        upsample_cross_entropy(logits, target)
    torch.testing.assert_close(
        upsample_cross_entropy(logits, target, ignore_index=stray),
        reference.upsample_cross_entropy(logits, target, ignore_index=stray),
    )
