"""The pyramids' shortcuts equal their plain definitions, in output and in every gradient."""

import copy

import pytest
import torch

import mbaops
from mbaops import freeze
from mbaops.errors import InputError
from mbaops.nn._fused.pooling_branches import masks
from mbaops.nn.aspp import ASPP, EXTRA_BRANCHES, MASPP, MBAASPP
from mbaops.nn.global_pooling import CARAFEPooling
from mbaops.nn.pooling_level import PoolingLevel
from mbaops.selection import force

SMALL = {"out_channels": 12, "branch_channels": 8, "pool_size": 5, "transformer_channels": 16}


def disturbed(module):
    """Moves every parameter and statistic off its starting value, where mistakes would hide."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(0.2 * (torch.rand_like if "var" in name else torch.randn_like)(tensor))
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    return module


def results(module, x):
    x = x.clone().requires_grad_()
    out = module(x)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    out.backward(grad)
    grads = {name: parameter.grad for name, parameter in module.named_parameters()}
    return {"out": out, "x": x.grad, **grads, **dict(module.named_buffers())}


def assert_paths_agree(module, x):
    module, x = disturbed(module).double(), x.double()
    with mbaops.use_reference():
        expected = results(copy.deepcopy(module), x)
    assert all(tensor is not None for tensor in expected.values())
    torch.testing.assert_close(results(module, x), expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("shape", [(3, 13, 10), (3, 5, 5), (1, 1, 1), (2, 2, 19), (70, 1, 1)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", ["sum", "joined"])
def test_mba_aspp_equals_the_long_way(shape, training, form):
    module, x = MBAASPP(7, **SMALL).train(training), torch.randn(shape[0], 7, *shape[1:])
    with force(aspp=form):
        assert_paths_agree(module, x)


@pytest.mark.parametrize("aggregator", ["conv", "mrb", "overlap_cnn", "omrb"])
@pytest.mark.parametrize("caps", [True, False])
def test_each_aggregator_equals_the_long_way_and_freezes(aggregator, caps):
    module = ASPP(5, 6, (1, 3), 4, caps=caps, aggregator=aggregator)
    x = torch.randn(3, 5, 7, 6).double()
    assert_paths_agree(module, x)
    torch.testing.assert_close(freeze(module)(x), module.eval()(x))


def test_fp32_kernels_match_float64_at_a_size_that_reaches_them_all():
    module = disturbed(MBAASPP(64, 48, branch_channels=64, pool_size=5, transformer_channels=64))
    x = torch.randn(3, 64, 16, 17)
    with mbaops.use_reference():
        expected = results(copy.deepcopy(module).double(), x.double())
    with torch.profiler.profile() as profile:
        found = results(module, x)
    kernels = ("gemm", "conv_winograd_weight_gradient", "attention_backward", "mrb_forward")
    assert {f"mbaops::{name}" for name in kernels} <= {event.name for event in profile.events()}
    for name, tensor in expected.items():
        assert (found[name] - tensor).double().norm() <= 1e-4 * tensor.double().norm() + 1e-4, name


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_output_keeps_the_layout_and_autocast_trains(layout):
    module = MBAASPP(7, **SMALL)
    x = torch.randn(2, 7, 6, 5).contiguous(memory_format=layout)
    assert module(x).is_contiguous(memory_format=layout)
    with torch.autocast("cpu", torch.bfloat16):
        out = module(x)
    out.float().square().mean().backward()
    assert out.dtype == torch.bfloat16
    assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in module.parameters())


def test_a_hook_on_the_aggregator_sees_the_concatenation():
    module, seen = MBAASPP(7, **SMALL), []
    module.aggregator.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    module(torch.randn(2, 7, 4, 3))
    assert seen == [(2, 80, 4, 3)]


def test_it_compiles_as_one_graph():
    module, x = MBAASPP(7, **SMALL).eval(), torch.randn(2, 7, 12, 9)
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))


def test_the_concatenation_is_never_built():
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        MBAASPP(7, **SMALL)(torch.randn(2, 7, 9, 9))
    assert shapes and not any(80 in shape for shape in shapes)


@pytest.mark.parametrize("name", EXTRA_BRANCHES)
def test_each_extra_branch_stands_alone(name):
    module = MASPP(7, branches=[name], caps=True, **SMALL)
    assert len(module.branches) == module.caps.weights.numel() == 5
    assert module.branches[4].__class__.__name__.startswith("CARAFE") == ("carafe" in name)
    assert module(torch.randn(2, 7, 4, 3)).shape == (2, 12, 4, 3)


def test_carafe_pooling_only_dims_the_border():
    (mask,) = masks([CARAFEPooling(4, 4)], [torch.randn(1, 4, 1, 1)], (33, 33))
    assert torch.isclose(mask, torch.tensor(1.0), atol=1e-5).sum() == 676
    assert mask[0, 0].item() == pytest.approx(9 / 25, abs=0.02)


@pytest.mark.parametrize("pooling", ["avg", "max", "conv"])
@pytest.mark.parametrize("ratio", [2, 4, 8])
def test_level_sizes_round_half_to_even(pooling, ratio):
    level = PoolingLevel(1, ratio, pooling)
    for size in range(1, 37):
        assert level(torch.ones(1, 1, size, 1)).shape[2:] == (max(1, round(size / ratio)), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"branches": ["ppt"]}, "carafe_avg, carafe_max"),
        ({"aggregator": "sum"}, "unknown aggregator 'sum'; choose from conv"),
        ({"rates": [2, 0]}, "rates must be at least 1"),
        ({"transformer_channels": 12}, "multiple of 8 heads"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        MBAASPP(4, **{**SMALL, **options})


def test_a_wrong_input_is_named():
    with pytest.raises(
        ValueError, match=r"ASPP: x must have shape \(N, 4, H, W\), got \(1, 5, 3, 3\)"
    ):
        ASPP(4)(torch.randn(1, 5, 3, 3))
