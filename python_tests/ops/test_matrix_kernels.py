"""The fp32 CPU kernels at the edges of their blocks, whatever shapes the heuristics give them."""

import random

import pytest
import torch
import torch.nn.functional as F

from mbaops import native
from mbaops.ops import linear
from mbaops.ops.attention import attention
from mbaops.ops.layout import in_layout_of, to_nhwc
from mbaops.ops.mrb import mrb
from mbaops.reference.activation import RELU
from mbaops.reference.attention import attention as reference_attention
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.mrb import mrb as reference_mrb
from mbaops.selection import explain, force
from python_tests.ops.contract import error
from python_tests.ops.specs.dense_conv import dense_conv2d
from python_tests.ops.specs.mrb import arguments

randn = torch.randn


@pytest.fixture(autouse=True)
def _cpu_back_ends(backend):
    if backend != "cpu" or "gemm" not in native.backends["cpu"].kernels:
        pytest.skip("this back end leaves matrix products to stock PyTorch")


@pytest.fixture(params=[1, 3, 16])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_matches(function, reference, *inputs):
    ours = [tensor.detach().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    found, expected = function(*ours), reference(*exact)
    grad = torch.randn_like(found)
    found = found, *torch.autograd.grad(found, ours, grad)
    expected = expected, *torch.autograd.grad(expected, exact, grad.double())
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.shape == wanted.shape and error(actual.detach(), wanted.detach()) < 2e-5


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (31, 33, 32),
        (100, 300, 530),
        (530, 70, 97),
        (20, 768, 64),
        (4100, 9, 5),
        (40, 70, 2100),
        (251, 333, 1030),
    ],
)
@pytest.mark.parametrize("name", ["gemm", "gemm_paired"])
def test_gemm_with_any_strides(shape, name):
    gemm = getattr(torch.ops.mbaops, name)
    rows, cols, depth = shape
    bias, residual = randn(cols), randn(rows, cols)

    def views(height, width):
        return randn(height, width), randn(width, height).T, randn(height, 2 * width)[:, ::2]

    for a in (*views(rows, depth), randn(1, 1).expand(rows, depth)):
        for b in views(depth, cols):
            expected = (a.double() @ b.double() + bias + residual).relu()
            ending = Epilogue(bias=bias, activation=RELU).kernel_arguments()
            assert error(gemm(a, b, None, residual, *ending), expected) < 1e-5
            packed = torch.ops.mbaops.pack_weight(b.T[:, :, None, None])
            found = gemm(a, b, packed, None, *NO_EPILOGUE.kernel_arguments())
            assert error(found, a.double() @ b.double()) < 1e-5


@pytest.mark.parametrize("shape", [(2, 67, 17, 19), (1, 3, 100, 131), (3, 2048, 2, 3)])
def test_layout_changes_keep_values_and_gradients(shape):
    x, grad = randn(shape, requires_grad=True), randn(shape)
    nhwc = to_nhwc(x)
    assert nhwc.is_contiguous(memory_format=torch.channels_last)
    back = in_layout_of(x, nhwc)
    assert back.is_contiguous() and torch.equal(nhwc, x) and torch.equal(back, x)
    assert torch.equal(torch.autograd.grad(back, x, grad)[0], grad)


def test_linear_has_first_and_second_derivatives():
    def penalty(function):
        def run(x, *rest):
            loss = function(x, *rest).square().sum()
            return torch.autograd.grad(loss, x, create_graph=True)[0]

        return run

    def plain(x, weight, bias, residual):
        return F.linear(x, weight, bias) + residual

    inputs = randn(5, 50, 70), randn(65, 70), randn(65), randn(5, 50, 65)
    assert_matches(linear.run, plain, *inputs)
    assert_matches(penalty(linear.run), penalty(plain), *inputs)


def check_3x3(shape, outs, padding, dilation, layout, forward="winograd", backward="winograd"):
    with force(dense_conv=forward, dense_conv_backward=backward), explain() as decisions:
        assert_matches(
            lambda x, w, b: dense_conv2d(x, w, 1, padding, dilation, Epilogue(bias=b)),
            lambda x, w, b: F.conv2d(x, w, b, 1, padding, dilation),
            randn(shape),
            randn(outs, shape[1], 3, 3).contiguous(memory_format=layout),
            randn(outs),
        )
    assert [d.candidate for d in decisions if "dense_conv" in d.op] == [forward, backward]


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_3x3_across_blocks(layout):
    check_3x3((1, 270, 5, 9), 70, (2, 2), (2, 2), layout, "per_tap")
    check_3x3((1, 140, 9, 9), 270, (2, 2), (2, 2), layout)
    check_3x3((1, 270, 5, 9), 20, (1, 1), (1, 1), layout)
    check_3x3((2, 17, 33, 33), 16, (8, 8), (8, 8), layout)


@pytest.mark.usefixtures("threads")
def test_threads_that_share_a_sum_apply_the_epilogue_once():
    x, weight, bias = randn(1, 530, 9, 8), randn(40, 530, 3, 3), 50 * randn(40)
    residual = 50 * randn(1, 40, 9, 8)
    for name in ("winograd", "per_tap"):
        with force(dense_conv=name):
            found = dense_conv2d(x, weight, 1, 1, 1, Epilogue(bias=bias, activation=RELU), residual)
        assert error(found, (F.conv2d(x, weight, bias, padding=1) + residual).relu()) < 1e-5
    block = arguments((2, 20, 7, 9), 400, 21, residual=True)
    assert_matches(mrb, reference_mrb, *(tensor.float() for tensor in block.values()))


@pytest.mark.usefixtures("threads")
def test_an_mrb_wide_enough_for_paired_products():
    block = arguments((2, 130, 19, 17), 420, 140, residual=True)
    with force(mrb="fused_paired"), explain() as decisions:
        assert_matches(mrb, reference_mrb, *(tensor.float() for tensor in block.values()))
    assert decisions[0].candidate == "fused_paired"


@pytest.mark.parametrize("passes", [("winograd",), ("per_tap",), ("im2col", "im2col")], ids=str)
def test_3x3_with_any_padding_and_dilation(passes):
    rng = random.Random(0)
    for _ in range(60):
        dilation = rng.choices([1, 2, 3, 7, 18], k=2)
        padding = [rng.choice([0, 1, d, d, 2 * d + 1]) for d in dilation]
        pairs = zip(dilation, padding, strict=True)
        size = [max(rng.randint(1, 20), 2 * (d - p) + 1) for d, p in pairs]
        check_3x3((2, 3, *size), 2, padding, dilation, torch.contiguous_format, *passes)


@pytest.mark.parametrize("kernel", [1, 3])
def test_fused_relu_keeps_nan(kernel):
    x = randn(1, 64, 24, 24).contiguous(memory_format=torch.channels_last)
    weight, bias, residual = randn(64, 64, kernel, kernel), randn(64), randn(1, 64, 24, 24)
    operands = weight, 1, kernel // 2, 1, Epilogue(bias=bias, activation=RELU), residual
    expected = (F.conv2d(x, weight, bias, padding="same") + residual).relu()
    assert error(dense_conv2d(x, *operands), expected) < 1e-5
    x[0, 5, 7, 8] = torch.nan
    spoilt = dense_conv2d(x, *operands).isnan()
    assert spoilt[F.conv2d(x, weight, padding="same").isnan()].all() and spoilt.sum() <= 64 * 8 * 8


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "width"),
    [(1, 1, 2, 2, 2), (2, 100, 530, 2, 64), (1, 131, 33, 1, 7), (1, 13, 260, 3, 80)],
)
def test_attention(batch, queries, keys, heads, width):
    assert_matches(
        lambda q, kv: attention(q, kv, heads),
        lambda q, kv: reference_attention(q, kv, heads),
        2 * randn(batch, queries, heads * width),
        randn(batch, keys, 2 * heads * width),
    )


def test_attention_survives_huge_scores_and_keeps_nan():
    query, pairs = 1e6 * randn(1, 9, 16), randn(1, 600, 32)
    assert error(attention(query, pairs, 2), reference_attention(query, pairs, 2)) < 1e-5
    query[0, 3, 0] = torch.nan
    spoilt = attention(query, pairs, 2).isnan()
    assert spoilt[0, 3, :8].all() and spoilt.sum() == 8
