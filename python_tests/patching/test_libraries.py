"""Patched models of other libraries against unpatched ones."""

import copy
import pickle

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from torchvision.models import segmentation

import mbaops

MODELS = {
    "smp-mobilenet": lambda: smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, classes=3),
    "smp-resnet": lambda: smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=3),
    "smp-efficientnet": lambda: smp.FPN("efficientnet-b0", encoder_weights=None, decoder_dropout=0),
    "deeplabv3": lambda: segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
    "lraspp": lambda: segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
    "mobilenetv2": lambda: timm.create_model("mobilenetv2_100", num_classes=3),
    "efficientnet": lambda: timm.create_model("efficientnet_b0", num_classes=3, drop_path_rate=0.2),
    "convnext": lambda: timm.create_model("convnext_atto", num_classes=3, ls_init_value=1.0),
}


def output(model, x):
    torch.manual_seed(1)
    out = model(x)
    return out["out"] if isinstance(out, dict) else out


def step(model, x):
    """The output, and every gradient in one vector."""
    out = output(model, x)
    weights = torch.arange(out.numel(), dtype=out.dtype).cos().view(out.shape)
    grads = torch.autograd.grad(
        (out * weights).sum(), list(model.parameters()), materialize_grads=True
    )
    return out, torch.cat([grad.flatten() for grad in grads])


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", MODELS)
def test_a_patched_model_equals_the_original(name):
    stock = MODELS[name]()
    for module in stock.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # One step then gives statistics that suit evaluation.
        elif isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    patched = copy.deepcopy(stock)
    report = mbaops.patch(patched)
    depthwise = [n for n, m in stock.named_modules() if getattr(m, "groups", 1) > 1]
    assert depthwise and set(depthwise) <= set(report.replaced)
    assert not any("timm" in reason for reason in report.skipped.values())

    # In float32, rounding moves enough ReLUs across zero to hide a wrong gradient.
    x = torch.randn(3, 3, *[64 if name == "smp-efficientnet" else 48] * 2, dtype=torch.float64)
    for actual, expected in zip(step(patched.double(), x), step(stock.double(), x), strict=True):
        assert error(actual, expected) < 1e-8
    torch.testing.assert_close(patched.state_dict(), stock.state_dict())
    stock.load_state_dict(patched.state_dict(), strict=True)
    patched.load_state_dict(stock.state_dict(), strict=True)

    with torch.no_grad():
        expected = output(stock.eval(), x)
        allowed = max(1e-4, 3 * error(output(stock.float(), x.float()), expected))
        for model in (patched.float().eval(), mbaops.freeze(patched)):
            for _ in range(3):  # a frozen model replays its third call
                assert error(output(model, x.float()), expected) < allowed


def test_a_patched_timm_block_pickles_and_compiles():
    stock = timm.create_model("efficientnet_b0").blocks[1][1]
    patched = copy.deepcopy(stock)
    assert mbaops.patch(patched).replaced[""] == "inverted residual block"
    compiled = torch.compile(pickle.loads(pickle.dumps(patched)), fullgraph=True, backend="eager")
    x = torch.randn(2, 24, 8, 8)
    assert error(compiled(x), stock(x)) < 1e-5


def test_our_models_patch_their_backbones():
    model = mbaops.create_model("deeplabv3plus", 2, backbone="mobilenetv2_035")
    report = mbaops.patch(model)
    assert not report.replaced and report.skipped["backbone.blocks.1.0"] == "already patched"
