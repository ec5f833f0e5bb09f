"""Streams and tensors past 2^31 elements: on a GPU, and as far as can be without."""

import pytest
import torch

from mbaops import ops
from mbaops.ops import narrow_conv
from mbaops.ops.join_grids import join_grids
from mbaops.ops.mrb import mrb_hidden
from mbaops.ops.omrb import omrb_paths
from mbaops.ops.pyramid_max_pool import pyramid_max_pool
from mbaops.reference.activation import RELU
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.omrb import Paths
from python_tests.backends import use_backend
from python_tests.emulator.library import emulated
from python_tests.ops.contract import CHANNELS_LAST, all_specs, differentiable, prepare, run
from python_tests.ops.specs.esp_pyramid import esp_pyramid
from python_tests.ops.specs.norm_act import norm_act

BACKENDS = ["emulator_forward", *["gpu"] * torch.cuda.is_available()]
specs = pytest.mark.parametrize("spec", all_specs(), ids=lambda spec: spec.name)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_device(out):
    return torch.full_like(out, 0.5)


@specs
@pytest.mark.parametrize("backend", BACKENDS)
def test_side_stream(spec, backend):
    """The inputs get their values late on a side stream, so a kernel on another would miss them."""
    with use_backend(backend) as device:
        spec.require_kernel(device)
        module, arguments = torch.get_device_module(device), spec.examples[0]()
        source, late = (prepare(spec, arguments, torch.float32, device) for _ in "12")
        expected = run(spec, spec.op, source, on_device)
        for tensor in differentiable(spec, late).values():
            tensor.zero_()
        module.synchronize()
        with module.stream(module.Stream()):
            if device == "cuda":
                torch.cuda._sleep(100_000_000)
            for name, tensor in differentiable(spec, late).items():
                tensor.copy_(differentiable(spec, source)[name].detach())
            actual = run(spec, spec.op, late, on_device)
        module.synchronize()
        assert_equal(actual, expected)


def filtered(**options):
    return lambda x: ops.depthwise_conv2d(x, x.new_ones(x.shape[1], 1, 3, 3), **options)


def inferred(op, *weight_shapes):
    """The forward pass alone, where the backward one has sums that the emulator cannot skip."""
    return lambda x: op(x.detach(), *(x.new_full(shape, 0.125) for shape in weight_shapes))


#: An op, and the shapes of one image of its inputs.
HUGE = {
    "depthwise": (filtered(padding=2, dilation=2), [(8, 16, 16)]),
    "depthwise_odd": (filtered(padding=1), [(9, 15, 15)]),
    "depthwise_strided": (filtered(stride=2), [(8, 16, 16)]),
    "depthwise_halving": (filtered(stride=2, padding=1), [(8, 16, 16)]),
    "depthwise_any": (filtered(dilation=2), [(8, 16, 16)]),  # undilated, it would go to cuDNN
    "carafe": (lambda x, logits: ops.carafe_from_logits(x, logits, 3), [(64, 4, 4), (36, 4, 4)]),
    "carafe_any": (lambda x, masks: ops.carafe(x, masks, 1), [(64, 4, 4), (1, 8, 8)]),
    "cap_concat": (lambda x: ops.cap_concat([x], x.new_ones(1).float()), [(8, 16, 16)]),
    "norm_act": (lambda x: norm_act(x, Epilogue(activation=RELU)), [(9, 15, 15)]),
    "pyramid_max_pool": (lambda x: pyramid_max_pool(x, [2])[0], [(2, 32, 32)]),
    "esp_pyramid": (inferred(lambda x, w: esp_pyramid(x, [w] * 5), (16, 16, 3, 3)), [(16, 4, 7)]),
    "narrow_conv": (inferred(lambda x, w: narrow_conv.run([x], w), (16, 16, 1, 1)), [(16, 8, 16)]),
    "join_grids": (lambda x, grid: join_grids([x], [grid], True), [(8, 16, 16), (8, 2, 2)]),
    "argmax_patches": (lambda x: ops.upsample_argmax(x, (18, 18)), [(32, 9, 9)]),
    "argmax": (lambda x: ops.upsample_argmax(x, (3, 3)), [(8, 16, 16)]),
    "omrb": (
        inferred(lambda z, w: omrb_paths(z, Paths(Epilogue(), w, w, 1e-6))[0], (64,)),
        [(64, 4, 8)],
    ),
    "mrb_hidden": (inferred(mrb_hidden, (32, 1, 3, 3), (32,)), [(32, 8, 8)]),
    "mrb": (
        inferred(ops.mrb, (32, 32, 1, 1), (32,), (32, 1, 3, 3), (32,), (32, 32, 1, 1), (32,)),
        [(32, 8, 8)],
    ),
}
#: These ops copy a map of the other layout first.
ONLY_LAYOUT = dict.fromkeys(["omrb", "mrb_hidden", "mrb"], "nhwc") | dict.fromkeys(
    ["esp_pyramid", "pyramid_max_pool", "narrow_conv", "join_grids"], "nchw"
)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, id=f"{name}-{label}")
        for name in HUGE
        for label, layout in {"nchw": torch.contiguous_format, "nhwc": CHANNELS_LAST}.items()
        if ONLY_LAYOUT.get(name, label) == label
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_last_image_of_more_than_2_to_the_31_elements(name, layout, backend):
    """The emulator runs only the grid's two ends, so that most pages are never touched."""
    op, shapes = HUGE[name]
    device, batch = "cuda" if backend == "gpu" else "cpu", 2**31 // 2000

    def ending_in(image, batch):
        shape = (batch, *image.shape[1:])
        try:
            images = torch.empty(shape, dtype=torch.bfloat16, device=device, memory_format=layout)
        except RuntimeError:
            pytest.skip("the memory for a tensor of 2^31 elements is not to be had")
        images[-1:] = image
        return images

    def last_results(batch):
        torch.manual_seed(0)
        inputs = [ending_in(torch.randn(1, *shape), batch).requires_grad_() for shape in shapes]
        results = [out := op(*inputs)]
        if out.requires_grad:
            results += torch.autograd.grad(
                out, inputs, ending_in(torch.randn(out[-1:].shape), batch)
            )
        return [result[-1].detach().clone() for result in results]

    ends = emulated(edge_blocks=50, multiprocessors=10**6)
    with use_backend("gpu") if backend == "gpu" else ends:
        torch.testing.assert_close(last_results(batch), last_results(1))
    torch.cuda.empty_cache()
