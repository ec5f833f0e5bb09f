import pytest
import torch
import torch.nn.functional as F

from mbaops import reference
from mbaops.benchmarks.timing import peak_bytes
from mbaops.ops import upsample_argmax, upsample_cross_entropy
from mbaops.selection.backend import on_cpu
from python_tests.ops.contract import CHANNELS_LAST, check
from python_tests.ops.specs.upsample import SPECS, argmax_arguments, loss_arguments


def test_equals_cross_entropy_with_weights_and_half_the_labels_ignored(backend):
    logits, weight = torch.randn(2, 5, 6, 7, device=backend), torch.rand(5, device=backend)
    target = torch.randint(5, (2, 24, 28), device=backend)
    target[:, ::2] = 255
    resized = F.interpolate(logits, (24, 28), mode="bilinear")
    expected = F.cross_entropy(resized, target, weight, ignore_index=255)
    torch.testing.assert_close(upsample_cross_entropy(logits, target.byte(), weight), expected)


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
    for spec, arguments in zip(SPECS, (loss_arguments, argmax_arguments), strict=True):
        check(spec, arguments((3, 19, 70, 50), size), torch.float32, "cpu", layout)


def test_the_loss_never_holds_full_size_logits():
    logits, target = (
        torch.randn(2, 21, 65, 65, requires_grad=True),
        torch.randint(21, (2, 257, 257)),
    )
    held = peak_bytes(lambda: upsample_cross_entropy(logits, target).backward())
    assert logits.nbytes <= held < 21 * target.numel() * 4 / 4


@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_trains_on_a_label_that_is_no_class(backend, compiled):
    logits = torch.randn(1, 3, 4, 4, device=backend, requires_grad=True)
    target = torch.randint(3, (1, 8, 8), device=backend)
    target[0, 2, 5] = 7
    loss_of = upsample_cross_entropy
    if compiled:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    if on_cpu(logits):
        with pytest.raises(ValueError, match=r"classes from 0 to 2 .* got 7"):
            loss_of(logits, target)
    else:
        loss = loss_of(logits, target)
        loss.backward()
        assert loss.isnan() and logits.grad.isnan().all()
