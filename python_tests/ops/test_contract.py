"""What every op promises on every back end."""

import random

import pytest
import torch

from python_tests.ops.contract import (
    CHANNELS_LAST,
    all_specs,
    assert_accurate,
    check,
    differentiable,
    exact,
    map_tensors,
    prepare,
    run,
    tensors_of,
)

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": CHANNELS_LAST}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture(params=all_specs(), ids=lambda spec: spec.name)
def spec(request, backend):
    request.param.require_kernel(backend)
    return request.param


@layouts
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_values_and_gradients(spec, backend, layout, dtype):
    dtype = getattr(torch, dtype)
    if dtype not in spec.dtypes:
        pytest.skip(f"the spec of {spec.name} does not list {dtype}")
    for example in spec.examples:
        arguments = example()
        out = check(spec, arguments, dtype, backend, layout)["output"]
        if out.dim() == 4:
            assert out.dtype == dtype
            x = tensors_of(arguments)[0]
            assert x.shape[1] == 1 or out.is_contiguous(memory_format=layout)


@layouts
def test_random_shapes(spec, backend, layout):
    for seed in range(12):
        rng = random.Random(f"{seed} {layout}")
        check(spec, spec.draw(rng), rng.choice(spec.dtypes), backend, layout)


@layouts
def test_inference(spec, backend, layout):
    for example in spec.examples:
        arguments = prepare(spec, example(), torch.float32, backend, layout)
        with torch.no_grad():
            expected = spec.reference(**prepare(spec, arguments, torch.float64))
            assert_accurate({"output": spec.op(**arguments)}, {"output": expected}, torch.float32)


def test_gradcheck(spec, backend):
    arguments = prepare(spec, spec.examples[0](), torch.float64, backend)
    leaves = [t.requires_grad_() for t in differentiable(spec, arguments).values()]
    if not spec.op(**arguments).is_floating_point():
        pytest.skip("the output is discrete")

    def function(*values):
        given = {id(leaf): value for leaf, value in zip(leaves, values, strict=True)}
        return spec.op(**map_tensors(lambda t: given.get(id(t), t.clone()), arguments))

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    # Second derivatives are stock PyTorch's, which on a GPU adds some sums in any order.
    unordered = 1e-12 if backend == "cuda" else 0
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, nondet_tol=unordered)


@layouts
def test_each_gradient_alone(spec, backend, layout):
    arguments = spec.examples[0]()
    for name in differentiable(spec, arguments):
        given = prepare(spec, arguments, torch.float32, backend, layout)
        expected = exact(spec, given, only=name)
        assert_accurate(run(spec, spec.op, given, only=name), expected, torch.float32)


@layouts
def test_results_repeat(spec, backend, layout):
    arguments = spec.examples[-1]()
    first, second = (
        run(spec, spec.op, prepare(spec, arguments, torch.float32, backend, layout)) for _ in "12"
    )
    for name, value in first.items():
        assert torch.equal(value, second[name]), name


def every_other_column(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def unaligned(tensor):
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def other_layout_for_all_but_the_first():
    seen = []

    def view(tensor):
        seen.append(tensor)
        if len(seen) == 1 or tensor.dim() != 4:
            return tensor
        other = CHANNELS_LAST if tensor.is_contiguous() else torch.contiguous_format
        return tensor.contiguous(memory_format=other)

    return view


@layouts
def test_views_and_expanded_gradients(spec, backend, layout):
    def ones(out):
        return out.new_ones(()).expand_as(out)

    for view in (every_other_column, unaligned, other_layout_for_all_but_the_first()):
        given = prepare(spec, spec.examples[-1](), torch.float32, backend, layout)
        expected = exact(spec, given)
        assert_accurate(run(spec, spec.op, map_tensors(view, given)), expected, torch.float32)

    given = prepare(spec, spec.examples[0](), torch.float32, backend, layout)
    twin = prepare(spec, given, torch.float32, backend, layout)
    expected = run(spec, spec.op, twin, torch.ones_like)
    torch.testing.assert_close(run(spec, spec.op, given, ones), expected, rtol=1e-4, atol=1e-5)


@layouts
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_one_bad_pixel_is_kept_and_contained(spec, backend, layout, poison):
    for corner in (0, -1):
        arguments = spec.examples[-1]()
        tensors_of(arguments)[0][(0, 0, corner, corner)[-tensors_of(arguments)[0].dim() :]] = poison
        given = prepare(spec, arguments, torch.float32, backend, layout)
        expected = exact(spec, given)
        for name, value in run(spec, spec.op, given).items():
            bad, stock_bad = ~value.isfinite().cpu(), ~expected[name].isfinite()
            if spec.local:
                assert not (bad & ~stock_bad).any(), f"{name} is spoilt where stock's is not"
            if name == "output":
                assert not (stock_bad & ~bad).any(), "the bad value was lost"
