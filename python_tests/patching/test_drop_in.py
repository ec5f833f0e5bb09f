"""A patched layer, and a module of ours, behaves toward other tools as a stock one does."""

import copy

import pytest
import timm
import torch
from torch import nn

import mbaops
from python_tests.nn.fused_paths import saved_storages
from python_tests.nn.test_user_edits import MODULES
from python_tests.ops.contract import CHANNELS_LAST, error
from python_tests.patching.test_swap import block, kernels_used, pair

LAYERS = {
    "1x1": (lambda: nn.Conv2d(64, 64, 1), (1, 64, 32, 32)),
    "1x1 of pooled maps": (lambda: nn.Conv2d(64, 64, 1), (3, 64, 1, 1)),
    "3x3": (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 32, 32)),
    "3x3 of few pixels": (lambda: nn.Conv2d(256, 256, 3, padding=1), (1, 256, 4, 4)),
    "linear": (lambda: nn.Linear(256, 256), (64, 256)),
    "linear of tokens": (lambda: nn.Linear(256, 256, bias=False), (2, 32, 256)),
    "pool": (lambda: nn.AdaptiveAvgPool2d(1), (2, 8, 5, 5)),
    "upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (2, 8, 5, 5)),
    "block": (lambda: block(activation=nn.Hardswish).eval(), (2, 16, 9, 11)),
}


@pytest.fixture(params=LAYERS)
def case(request):
    build, shape = LAYERS[request.param]
    x = torch.empty(shape, memory_format=CHANNELS_LAST if len(shape) == 4 else None).normal_()
    return *pair(build()), x.requires_grad_()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_output_is_no_view(case, mode):
    stock, patched, x = case
    with mode():
        assert stock(x)._base is None and patched(x)._base is None


def test_a_vectorised_jacobian(case):
    *layers, x = case
    expected, found = (
        torch.autograd.functional.jacobian(lambda x, f=f: f(x).flatten()[:3], x, vectorize=True)
        for f in layers
    )
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("frozen", ["weight", "input"])
def test_a_linear_layer_keeps_no_more_than_stock(frozen):
    kept = []
    for layer in pair(nn.Linear(256, 256).requires_grad_(frozen != "weight")):
        with saved_storages() as storages:
            layer(torch.randn(640, 256, requires_grad=frozen != "input"))
        kept.append(sum(storage.nbytes() for storage in storages.values()))
    assert kept[1] <= kept[0]


@pytest.mark.parametrize("name", MODULES)
def test_a_global_hook_sees_every_layer_of_our_modules(name):
    module, seen = MODULES[name](), set()
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.add(layer)):
        module(torch.randn(2, 6, 13, 33))
    assert seen == {layer for layer in module.modules() if not isinstance(layer, nn.ModuleList)}


def test_tools_find_a_patched_layer_by_its_class():
    _, patched = pair(nn.Sequential(nn.Conv2d(32, 32, 1), nn.Linear(64, 64)))
    counters = {nn.Conv2d: "conv", nn.Linear: "linear"}
    assert [counters.get(type(layer)) for layer in patched] == ["conv", "linear"]
    assert type(patched[0]) != nn.Linear and not isinstance(nn.Conv2d(1, 1, 1), type(patched[0]))  # noqa: E721


def test_a_counter_that_hooks_layers_by_class_sees_all_of_a_patched_model():
    """This is how thop and ptflops count operations."""
    seen = []
    for model in pair(timm.create_model("test_efficientnet").eval()):
        seen.append(sizes := [])
        for layer in model.modules():
            if type(layer) in {nn.Conv2d, nn.Linear}:
                layer.register_forward_hook(lambda _, __, out, to=sizes: to.append(out.shape))
        model(torch.randn(1, 3, 32, 32))
    assert len(seen[0]) > 10 and seen[0] == seen[1]


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_converts_a_patched_layer():
    quantization = pytest.importorskip("torch.ao.quantization")
    if torch.backends.quantized.engine not in ("x86", "fbgemm", "onednn"):
        pytest.skip("this build of torch has no default engine for quantised layers")
    stock, patched = (
        quantization.quantize_dynamic(m) for m in pair(nn.Sequential(nn.Linear(64, 64)))
    )
    x = torch.randn(3, 64)
    assert type(patched[0]) is type(stock[0]) and torch.equal(patched(x), stock(x))


@pytest.mark.parametrize("part", ["model", "backbone"])
def test_torchs_sync_batch_norm_keeps_the_activations_of_a_mobile_trunk(part):
    model = mbaops.create_model("deeplabv3plus", 2, backbone="mobilenetv2_035")
    converted, x = copy.deepcopy(model), torch.randn(2, 3, 48, 48)
    nn.SyncBatchNorm.convert_sync_batchnorm(converted if part == "model" else converted.backbone)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in converted.backbone.modules())
    assert converted.state_dict().keys() == model.state_dict().keys()
    for module in model, converted:
        module.pyramid.aggregator.dropout.p = 0
    expected = model.double()(x.double())
    torch.testing.assert_close(converted.double()(x.double()), expected)
    with mbaops.use_reference():
        torch.testing.assert_close(converted(x.double()), expected)


EDITS = {
    "a flag": lambda block: setattr(block, "downsample", None),
    "a new child": lambda block: setattr(block, "se", nn.Tanh()),
    "another child": lambda block: setattr(block, "act1", nn.Tanh()),
    "a hook": lambda block: block.bn2.register_forward_hook(lambda _, __, out: out + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_later_edits_to_a_timm_block_take_effect(edit):
    original = timm.models.resnet.BasicBlock(32, 32, downsample=nn.Conv2d(32, 32, 1))
    (stock, patched), x = pair(original), torch.randn(2, 32, 9, 9)
    assert "norm_act_tracking" in kernels_used(lambda: patched(x))
    for module in stock, patched:
        EDITS[edit](module)
    torch.testing.assert_close(patched(x), stock(x), rtol=1e-4, atol=1e-4)
