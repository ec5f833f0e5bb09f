"""The launchers' choices that the contract suite's small shapes and default settings leave out."""

import random

import pytest
import torch

import mbaops
from mbaops.benchmarks.tiles import chosen_tile, tile_choices
from mbaops.ops import depthwise as depthwise_op
from mbaops.reference import activation
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection import explain
from mbaops.selection.choice import choices
from python_tests.backends import use_backend
from python_tests.emulator.library import emulated, launched_kernels, load
from python_tests.ops.contract import (
    CHANNELS_LAST,
    all_specs,
    assert_accurate,
    check,
    exact,
    prepare,
    run,
)
from python_tests.ops.specs import carafe, depthwise, upsample

SPECS = {spec.name: spec for spec in all_specs()}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": CHANNELS_LAST}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def same_size(shape, window, rates):
    return depthwise.arguments(shape, window, 1, [rate * (window // 2) for rate in rates], rates)


#: Large enough to be cut into tiles along every axis.
LARGE = {
    "depthwise_conv2d": [
        lambda: same_size((1, 2, 100, 104), 3, (5, 3)),
        lambda: same_size((1, 1, 61, 203), 3, (1, 2)),
        lambda: same_size((2, 72, 19, 21), 3, (4, 1)),
        lambda: depthwise.arguments((2, 12, 53, 20), 3, 2, 1),
        lambda: depthwise.arguments((3, 7, 67, 88), 3, 2, 1),
    ],
    "carafe_from_logits": [
        lambda: carafe.arguments("logits", (1, 136, 5, 7), 5, 1, 2),
        lambda: carafe.arguments("logits", (1, 8, 19, 23), 5, 1, 2),
        lambda: carafe.arguments("logits", (1, 28, 15, 22), 5, 1, 2),
    ],
    "upsample_cross_entropy": [
        lambda: upsample.loss_arguments((2, 41, 40, 70), (50, 90)),
        lambda: upsample.loss_arguments((1, 5, 30, 21), (117, 81)),
        lambda: upsample.loss_arguments((1, 4, 31, 30), (62, 60)),
    ],
    "upsample_pixel_losses": [
        lambda: upsample.loss_arguments(
            (2, 41, 20, 35), (50, 45), reduction="none", label_smoothing=0.1, align_corners=True
        ),
    ],
    "upsample_class_sums": [lambda: upsample.sums_arguments((2, 41, 20, 35), (100, 45))],
    "upsample_argmax": [
        lambda: upsample.argmax_arguments((1, 5, 30, 21), (117, 81)),
        lambda: upsample.argmax_arguments((1, 4, 31, 30), (62, 60)),
    ],
}


@layouts
def test_every_candidate_of_every_tile_choice(layout):
    with emulated(multiprocessors=1):
        for choice, candidates in tile_choices(load()).items():
            *_, spec = (s for name, s in SPECS.items() if name.startswith(choice.split(".")[0]))
            for index, value in enumerate(candidates):
                half = index % 2 == 0 and torch.bfloat16 in spec.dtypes
                dtype = torch.bfloat16 if half else torch.float32
                with chosen_tile(load(), choice, value):
                    for example in LARGE.get(spec.name, spec.examples[-1:]):
                        check(spec, example(), dtype, "cpu", layout)


@layouts
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("backend", ["emulator_forward", *["gpu"] * torch.cuda.is_available()])
def test_many_tiles(name, layout, backend):
    with use_backend(backend) as device:
        for example in LARGE[name]:
            for dtype in (torch.bfloat16, *[torch.float32] * (backend == "gpu")):
                check(SPECS[name], example(), dtype, device, layout)


def test_an_unknown_tile_choice_is_refused():
    with pytest.raises(ValueError, match="candidate"), chosen_tile(load(), "cap_concat.threads", 7):
        pass


@layouts
@pytest.mark.parametrize(("architecture", "multiprocessors"), [(75, 40), (90, 132), (120, 1)])
def test_other_gpus(layout, architecture, multiprocessors):
    with emulated(architecture=architecture, multiprocessors=multiprocessors, reverse=True):
        for spec in SPECS.values():
            if spec.has_kernel("cpu"):
                dtype = torch.float16 if torch.float16 in spec.dtypes else spec.dtypes[0]
                for example in LARGE.get(spec.name, spec.examples[-1:]):
                    check(spec, example(), dtype, "cpu", layout)


@layouts
def test_depthwise_stencils(layout):
    """Every shift within a pack, for aligned widths and others, and each window."""
    rng = random.Random(0)
    with emulated():
        for rate in [*range(1, 18), 24, 60]:
            for window, width in [(3, 8 * rng.randint(1, 30)), (rng.choice([3, 5, 7]), rate + 20)]:
                shape = (rng.randint(1, 2), rng.randint(1, 3), rng.randint(4, 50), width)
                arguments = same_size(shape, window, (rng.choice([1, 2, rate]), rate))
                dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
                check(SPECS["depthwise_conv2d"], arguments, dtype, "cpu", layout)


@layouts
@pytest.mark.parametrize("architecture", [75, 90])
def test_depthwise_tiles_take_any_padding_and_size(layout, architecture):
    """Each pass is one tiled launch, and one more adds up the weights' and the bias's gradients."""
    spec, rng = SPECS["depthwise_conv2d"], random.Random(architecture)
    examples = [
        same_size((3, 7, 7, 7), 5, (1, 1)),
        same_size((3, 7, 7, 7), 7, (1, 1)),
        same_size((1, 5, 14, 14), 7, (1, 1)),
        same_size((1, 40, 9, 56), 7, (1, 1)),
        same_size((5, 4, 1, 2), 3, (1, 1)),
        same_size((17, 164, 1, 1), 7, (1, 1)),  # many tables, of many columns
        same_size((1, 1, 50, 600), 7, (1, 85)),
        depthwise.arguments((1, 2, 70, 150), 3, 1, 0, 4),
    ]
    for _ in range(12):
        window, rates = rng.choice([3, 3, 5, 7]), (rng.randint(1, 4), rng.randint(1, 4))
        spans = [rate * (window - 1) for rate in rates]
        size = [span + rng.randint(1, 12) for span in spans]
        padding = [rng.randint(0, span + 1) for span in spans]
        examples.append(
            depthwise.arguments((2, rng.choice([2, 8]), *size), window, 1, padding, rates)
        )
    with emulated(architecture=architecture, multiprocessors=2) as counters:
        for arguments in examples:
            dtype = rng.choice([torch.float32, torch.float16])
            given = prepare(spec, arguments, dtype, "cpu", layout)
            launched_kernels()
            counters.launches = 0
            results = run(spec, spec.op, given)
            assert counters.launches == 3
            assert not any("plain" in kernel for kernel in launched_kernels())
            assert_accurate(results, exact(spec, given), dtype)


@layouts
@pytest.mark.parametrize("padding", [0, 2, 5])
def test_depthwise_padding_spreads_no_nan(layout, padding):
    spec = SPECS["depthwise_conv2d"]
    arguments = depthwise.arguments((1, 2, 11, 9), 3, 1, padding, 2)
    arguments["x"][0, 0, 0, 0] = arguments["x"][0, 1, -1, -1] = torch.nan
    given = prepare(spec, arguments, torch.float32, "cpu", layout)
    with emulated():
        results = run(spec, spec.op, given)
    for name, expected in exact(spec, given).items():
        torch.testing.assert_close(
            results[name], expected.float(), equal_nan=True, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "shape", [(1, 2, 2**14, 2**14), (1, 2**11, 2**10, 2**10), (2**27, 3, 1, 1)], ids=str
)
def test_depthwise_leaves_to_stock_what_the_tiles_cannot_index(shape):
    x, weight = torch.zeros(()).expand(shape), torch.zeros(shape[1], 1, 3, 3)
    with emulated(), explain() as decisions:
        depthwise_op._CONVOLUTION.passes(x, weight, ConvGeometry(1, 1, 1, 1), training=True)
    assert [decision.candidate for decision in decisions] == ["stock", "stock"]


@layouts
@pytest.mark.parametrize(("name", "stride"), [("tiled", 1), ("tiled", 2), ("plain", 3)])
def test_depthwise_rounds_float32_weights_as_autocast_does(layout, name, stride):
    forward, backward = (
        choice.candidates[name].run
        for choice in (choices["depthwise"], choices["depthwise_backward"])
    )
    x = torch.randn(2, 8, 9, 16).bfloat16().contiguous(memory_format=layout)
    wide, geometry = torch.randn(8, 1, 3, 3), ConvGeometry(stride, stride, 1, 1)

    def results(weight):
        out = forward(x, weight, geometry, Epilogue())
        return out, *backward(out, x, weight, geometry, (True, True, True))

    with emulated():
        found, expected = results(wide), results(wide.bfloat16())
    assert [result.dtype for result in found[2:]] == [torch.float32] * 2
    torch.testing.assert_close([result.bfloat16() for result in found], expected, rtol=0, atol=0)


@layouts
@pytest.mark.parametrize("window", [3, 5])
def test_depthwise_at_stride_two(layout, window):
    spec, rng = SPECS["depthwise_conv2d"], random.Random(window)
    with emulated():
        for channels in (1, 3, 8, 34, 96):
            for padding in (0, 1, 3, (2, 6)):
                shape = (rng.randint(1, 2), channels, rng.randint(5, 24), rng.randint(5, 12))
                arguments = depthwise.arguments(shape, window, 2, padding)
                check(spec, arguments, rng.choice([torch.float32, torch.float16]), "cpu", layout)
        for name in ("x[0]", "weight[0]"):
            given = prepare(spec, arguments, torch.float32, "cpu", layout)
            expected = exact(spec, given, only=name)
            assert_accurate(run(spec, spec.op, given, only=name), expected, torch.float32)


@layouts
@pytest.mark.parametrize("name", ["RELU", "RELU6", "HARDSWISH", "SILU"])
def test_depthwise_activations(layout, name):
    code = getattr(activation, name)
    for width, stride in [(16, 1), (15, 1), (16, 2), (15, 2), (15, 3)]:
        x = 3 * torch.randn(1, 8, 9, width).contiguous(memory_format=layout)
        x[0, 0, 4, 4] = float("nan")
        epilogue = Epilogue(bias=torch.randn(8), activation=code)
        arguments = x, torch.randn(8, 1, 3, 3), ConvGeometry(stride, stride, 1, 1), epilogue
        with mbaops.use_reference():
            expected = depthwise_op.run(*arguments)
        with emulated():
            torch.testing.assert_close(depthwise_op.run(*arguments), expected, equal_nan=True)


@layouts
@pytest.mark.parametrize("scale", [1, 2, 3, 4, 5, 6])
def test_carafe_scales(layout, scale):
    with emulated():
        for window, operand, name in [(3, "masks", "carafe"), (5, "logits", "carafe_from_logits")]:
            arguments = carafe.arguments(operand, (1, 12, 7, 9), window, 1 + scale % 2, scale)
            check(SPECS[name], arguments, torch.float32, "cpu", layout)


@layouts
@pytest.mark.parametrize(("architecture", "multiprocessors"), [(75, 1), (86, 1), (90, 132)])
def test_carafe_gradients_share_one_kernel(layout, architecture, multiprocessors):
    """Several buffers and shares of the channels, each width of a copy, and each gradient alone."""
    spec, rng = SPECS["carafe_from_logits"], random.Random(architecture)
    cases = [((1, 72, 3, 20), 5, 1, 2), ((2, 22, 13, 6), 3, 2, 2), ((1, 18, 5, 17), 5, 1, 2)]
    cases += [((1, 9, 7, 13), 5, 1, scale) for scale in (1, 5)]
    with emulated(
        architecture=architecture, multiprocessors=multiprocessors, reverse=architecture == 86
    ):
        for case in cases:
            dtype = rng.choice([torch.float32, torch.bfloat16])
            given = prepare(spec, carafe.arguments("logits", *case), dtype, "cpu", layout)
            only = rng.choice([None, None, "x[0]", "logits[0]"])
            launched_kernels()
            results = run(spec, spec.op, given, only=only)
            assert not any("plain" in kernel for kernel in launched_kernels())
            assert_accurate(results, exact(spec, given, only=only), dtype)


@layouts
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 8, 31, 30), (62, 60)),
        ((1, 3, 33, 17), (129, 65)),
        ((1, 6, 14, 15), (112, 57)),
        ((1, 1, 15, 15), (53, 60)),
        ((1, 2, 10, 20), (120, 80)),
        ((1, 151, 9, 20), (36, 80)),
    ],
    ids=str,
)
def test_upsampling_in_patches(layout, shape, size):
    """Both patch sizes, several patches to a cell, and tiles that the classes make smaller."""
    with emulated(reverse=shape[1] % 2) as counters:
        for dtype in (torch.float32, torch.float16):
            arguments = upsample.loss_arguments(shape, size)
            check(SPECS["upsample_cross_entropy"], arguments, dtype, "cpu", layout)
        arguments = upsample.argmax_arguments(shape, size)
        check(SPECS["upsample_argmax"], arguments, torch.float32, "cpu", layout)
        counters.launches = 0
        logits, target = torch.randn(shape, requires_grad=True), torch.zeros(shape[0], *size).long()
        target[-1, -1, -1] = 2**32
        assert mbaops.ops.upsample_cross_entropy(logits, target).isnan(), "a GPU does not raise"
        assert counters.launches == 2, "the kernels for any size ran instead"


@pytest.mark.parametrize("pixel", [(0, 0), (3, 4), (9, 11)], ids=str)
def test_patches_keep_a_logit_of_minus_infinity_harmless(pixel):
    logits, target = torch.randn(1, 3, 10, 12), torch.randint(2, (1, 40, 48))
    logits[0, 2][pixel] = -torch.inf
    with emulated():
        loss = mbaops.ops.upsample_cross_entropy(logits.requires_grad_(), target)
        labels = mbaops.ops.upsample_argmax(logits, (40, 48))
    finite = logits.detach().clamp(min=-1e6).requires_grad_()
    expected = mbaops.reference.upsample_cross_entropy(finite, target)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*torch.autograd.grad(loss + expected, (logits, finite)))
    assert torch.equal(labels, mbaops.reference.upsample_argmax(finite, (40, 48)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_depthwise_halving(dtype):
    spec = SPECS["depthwise_conv2d"]
    with emulated():
        for shape in [(1, 1, 1, 8), (5, 3, 2, 8), (2, 5, 9, 24), (1, 2, 14, 280)]:
            check(spec, depthwise.arguments(shape, 3, 2, 1), dtype, "cpu", LAYOUTS["nchw"])
        given = prepare(spec, depthwise.arguments((2, 5, 9, 24), 3, 2, 1), dtype, "cpu")
        for name in ("x[0]", "weight[0]"):
            expected = exact(spec, given, only=name)
            assert_accurate(run(spec, spec.op, given, only=name), expected, dtype)
