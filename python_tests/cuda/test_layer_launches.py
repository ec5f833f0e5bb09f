"""What frozen layers, our blocks and other libraries' patched models launch on a GPU."""

import copy
from collections import Counter

import pytest
import timm
import torch
from torch import nn
from torchvision.models import resnet

import mbaops
from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.depthwise import DepthwiseConv2d
from python_tests.cuda.launches import count
from python_tests.emulator.library import emulated
from python_tests.nn.test_norm_act import randomised
from python_tests.ops.contract import CHANNELS_LAST, error

FINISH, DEPTHWISE = "mbaops.norm_act_forward", "mbaops.depthwise_tiled_forward"
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": CHANNELS_LAST}


class Unfoldable(nn.Sequential):
    """A hook on it keeps `freeze` from folding the norms of the sequence inside."""

    def __init__(self, *layers):
        super().__init__(nn.Sequential(*layers))
        self.register_forward_hook(lambda *_: None)


FROZEN = {
    "block": (lambda: ConvBlock(16, 16, 3), {"convolution": 1, FINISH: 1}),
    "bias": (
        lambda: nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU()),
        {"convolution": 1, FINISH: 1},
    ),
    "bias and norm": (
        lambda: Unfoldable(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.SiLU()),
        {"convolution": 1, FINISH: 1},
    ),
    "groups and a residual": (
        lambda: resnet.Bottleneck(16, 4, groups=2),
        {"convolution": 3, FINISH: 3},
    ),
    "depthwise": (
        lambda: nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.BatchNorm2d(16)),
        {DEPTHWISE: 1},
    ),
    "our depthwise": (lambda: DepthwiseConv2d(16, padding=1), {DEPTHWISE: 1}),
    # The second launch of a stock convolution adds its bias.
    "layers left to stock": (
        lambda: nn.Sequential(nn.Conv2d(16, 4, 5), nn.ConvTranspose2d(4, 4, 2, 2), nn.Linear(8, 3)),
        {"convolution": 4, "addmm": 1},
    ),
    "linear": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(1024, 32)), {"addmm": 1}),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_layer_ends_in_one_pass_and_derives_nothing_again(name, dtype):
    build, launches = FROZEN[name]
    module, x = build().eval(), torch.randn(2, 16, 8, 8)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            randomised(norm)
    assert Counter(count(module, x, "frozen", dtype)) == launches
    with mbaops.use_reference():
        expected = module(x).detach()
    with emulated(), torch.autocast("cpu", dtype, enabled=dtype is not None):
        assert error(mbaops.freeze(module)(x.to(dtype)), expected) < (2e-2 if dtype else 1e-5)


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_layer_notices_new_weights_under_autocast(name):
    frozen, x = mbaops.freeze(FROZEN[name][0]()), torch.randn(2, 16, 8, 8).bfloat16()
    with emulated(), torch.autocast("cpu", torch.bfloat16):
        before = frozen(x)
        frozen.load_state_dict({key: 2 * value for key, value in frozen.state_dict().items()})
        # A copy has derived nothing yet.
        assert torch.equal(frozen(x), copy.deepcopy(frozen)(x))
        assert not torch.equal(frozen(x), before)


def test_one_autocast_block_casts_an_unfrozen_weight_once():
    class Twice(ConvBlock):
        def forward(self, x):
            return super().forward(super().forward(x))

    launches = count(Twice(16, 16), torch.randn(2, 16, 4, 4), "eval", torch.bfloat16)
    assert launches.count("_to_copy") == 1


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_depthwise_layer_trains_under_autocast_without_a_cast(create_graph):
    stock = nn.Conv2d(16, 16, 3, padding=1, groups=16)
    mbaops.patch(ours := copy.deepcopy(stock))
    x, grad = torch.randn(2, 2, 16, 8, 8).bfloat16()
    assert "_to_copy" not in count(ours, x, "train", torch.bfloat16)
    expected = torch.autograd.grad(stock(x.float()), [*stock.parameters()], grad.float())
    with emulated():
        with torch.autocast("cpu", torch.bfloat16):
            out = ours(x)
        found = torch.autograd.grad(out, [*ours.parameters()], grad, create_graph=create_graph)
    assert all(error(a.detach(), b) < 1e-2 for a, b in zip(found, expected, strict=True))


MODELS = {
    "ConvBlock": lambda: ConvBlock(3, 16, 3),
    "MPFANet": lambda: mbaops.create_model("mpfanet", 2, backbone="test_resnet", width=16),
    "EfficientNet": lambda: timm.create_model("test_efficientnet", num_classes=2),
    "ConvNeXt": lambda: timm.create_model("test_convnext", num_classes=2),
    "U-Net": lambda: pytest.importorskip("segmentation_models_pytorch").Unet(
        "resnet18", 3, None, decoder_channels=(16, 8, 8)
    ),
}


@pytest.mark.parametrize(("layout", "dtype"), [("nchw", None), ("nhwc", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_no_model_launches_more_than_stock_or_leaves_cudnn(name, layout, dtype):
    stock = MODELS[name]()
    mbaops.patch(ours := copy.deepcopy(stock))
    x = torch.randn(2, 3, 32, 32).contiguous(memory_format=LAYOUTS[layout])
    with emulated(edge_blocks=1):
        for mode in ("frozen", "eval", "train"):
            found, limit = count(ours, x, mode, dtype), count(stock, x, mode, dtype, stock=True)
            assert len(found) <= len(limit), mode
            for product in ("mm", "addmm", "bmm"):
                assert found.count(product) <= limit.count(product), mode
