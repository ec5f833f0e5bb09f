import copy
import pickle
from functools import partial

import pytest
import torch

import mbaops
from mbaops.benchmarks.timing import peak_bytes
from mbaops.errors import InputError
from mbaops.models.espnet import espnet, espnet_dbaspp
from mbaops.nn.gridding import GriddingWarning
from python_tests.nn.fused_paths import assert_paths_agree, randomised
from python_tests.ops.contract import error

both = pytest.mark.parametrize("build", [espnet, espnet_dbaspp])


@pytest.mark.parametrize(
    ("build", "classes", "options", "count"),
    [
        (espnet, 20, {}, 364_569),
        (espnet, 12, {"decoder": "camvid"}, 354_517),
        (espnet_dbaspp, 21, {}, 315_067),
        (espnet_dbaspp, 12, {}, 299_020),
        (espnet_dbaspp, 21, {"context": "none"}, 128_443),
    ],
)
def test_parameter_counts(build, classes, options, count):
    assert sum(p.numel() for p in build(classes, **options).parameters()) == count


@both
@pytest.mark.parametrize(
    ("shape", "decoder"), [((2, 3, 37, 70), "cityscapes"), ((1, 3, 1, 1), "camvid")]
)
def test_kernels_equal_stock(build, shape, decoder):
    model = randomised(build(3, p=1, q=1, decoder=decoder))
    assert assert_paths_agree(model, torch.randn(shape)).shape == (shape[0], 3, *shape[2:])


@pytest.mark.parametrize("context", ["densenet", "aspp"])
def test_context_ablations(context):
    model = randomised(espnet_dbaspp(2, p=1, q=1, context=context))
    assert model.context.layers[0].reduce.norm is not None
    assert_paths_agree(model, torch.randn(1, 3, 24, 17))


def test_denseaspps_rates_grid():
    with pytest.warns(GriddingWarning, match="share the factor 3"):
        espnet_dbaspp(2, context="denseaspp")


@both
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
def test_bfloat16_and_channels_last(build, autocast):
    model = build(6, p=1, q=1).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 40, 48).contiguous(memory_format=torch.channels_last)
    expected = model(x).detach()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = model(x) if autocast else model.bfloat16()(x.bfloat16())
    assert out.dtype == torch.bfloat16
    assert error(out.detach(), expected) < 0.05
    out.float().square().mean().backward()
    assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("build", [espnet, partial(espnet_dbaspp, context="none")])
def test_gradients_are_the_same_on_up_to_eight_threads(build):
    model, x, results = build(6, p=1, q=1), torch.randn(2, 3, 160, 200), []
    threads = torch.get_num_threads()
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            results.append(torch.autograd.grad(model(x), model.parameters(), x.repeat(1, 2, 1, 1)))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_training_takes_at_most_half_of_stocks_memory():
    model, x = espnet_dbaspp(21), torch.randn(2, 3, 184, 240)

    def step():
        out = model(x)
        torch.autograd.grad(out, model.parameters(), grad)

    grad = torch.randn(2, 21, 184, 240)
    ours = peak_bytes(step)
    with mbaops.use_reference():
        assert ours <= peak_bytes(step) / 2


def test_compiles_as_one_graph():
    model, x = espnet_dbaspp(3, p=1, q=1, rates=[1]), torch.randn(2, 3, 17, 24)
    twin = copy.deepcopy(model)
    out = torch.compile(model, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(out, twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    frozen, x = mbaops.freeze(model.refine4), torch.randn(1, 10, 4, 5)
    torch.testing.assert_close(torch.compile(frozen, fullgraph=True, backend="eager")(x), frozen(x))


def test_a_frozen_model_pickles_and_takes_an_empty_batch():
    frozen, x = mbaops.freeze(espnet_dbaspp(3, p=1, q=1)), torch.randn(1, 3, 9, 9)
    assert torch.equal(pickle.loads(pickle.dumps(frozen)).logits(x), frozen(x))
    assert frozen(x[:0]).shape == (0, 3, 9, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pretrained_backbone": True}, "no separate backbone"),
        ({"q": 0}, "must be at least 1"),
        ({"decoder": "voc"}, "decoder must be cityscapes or camvid"),
        ({"context": "psp"}, "context must be dbaspp"),
        ({"context": "none", "rates": [1]}, "need a context"),
        ({"rates": []}, "rates must be positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        espnet_dbaspp(3, **options)


def test_a_grey_image_is_named():
    with pytest.raises(ValueError, match="x must have 3 channels"):
        espnet(3)(torch.randn(1, 1, 8, 8))


def test_exports_for_sizes_of_any_parity():
    model, size = espnet(3, p=1, q=1).eval(), torch.export.Dim.DYNAMIC
    example = (torch.randn(1, 3, 40, 48),)
    exported = torch.export.export(model, example, dynamic_shapes=({2: size, 3: size},)).module()
    for x in (torch.randn(1, 3, 37, 43), torch.randn(1, 3, 50, 33)):
        torch.testing.assert_close(exported(x), model(x))


def test_the_reference_path_runs_under_autocast():
    with mbaops.use_reference(), torch.autocast("cpu", torch.bfloat16):
        assert espnet_dbaspp(3, p=1, q=1)(torch.randn(2, 3, 16, 16)).dtype == torch.bfloat16
