"""Every form of every module equals its definition, whether or not this machine would choose it."""

import copy

import pytest
import torch
from torch import nn

import mbaops
from mbaops.fusion.separable import run_separable
from mbaops.models import create_model
from mbaops.nn import ASPP, DBASPP, ESP, MBAASPP, MPFA, MRB
from mbaops.nn.decoder import Decoder
from mbaops.nn.esp import ESPStage
from mbaops.nn.global_pooling import GlobalPooling
from mbaops.nn.mpfa import InvertedResidual
from mbaops.nn.pooling_transformer import PoolingTransformer
from mbaops.ops.resize import resize
from mbaops.selection import candidates, explain, force
from python_tests.nn.fused_paths import randomised
from python_tests.nn.test_dbaspp import Projected
from python_tests.ops.contract import CHANNELS_LAST, error, upstream


class Decoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder(12, 12, 7)

    def forward(self, x):
        return self.decoder(x, x[:, :, ::3, ::2])


class SeparablyDecoded(nn.Module):
    def __init__(self):
        super().__init__()
        depthwise = nn.Conv2d(24, 24, 3, padding=1, groups=24, bias=False)
        self.layers = nn.Sequential(depthwise, nn.Conv2d(24, 7, 1), nn.BatchNorm2d(7), nn.PReLU(7))

    def forward(self, x):
        context = x[:, :, ::3, ::2]
        if (out := run_separable(self.layers, context, x, False)) is not None:
            return out
        return self.layers(torch.cat([resize(context, x.shape[2:]), x], 1))


def mba_aspp():
    return MBAASPP(12, 8, branch_channels=4, pool_size=3, transformer_channels=8)


def espnet():
    return nn.Sequential(nn.Conv2d(12, 3, 1), create_model("espnet", 3, p=1, q=1))


def mpfanet():
    return nn.Sequential(
        nn.Conv2d(12, 3, 1), create_model("mpfanet", 3, backbone="test_resnet", width=16)
    )


#: For each choice, modules of 12 input channels that make it.
FORMS = {
    "aspp": [mba_aspp, lambda: ASPP(12, 6, [2], 4, aggregator="mrb")],
    "change_layout": [lambda: MRB(12)],
    "dbaspp": [lambda: DBASPP(12), lambda: Projected(False, norm=True)],
    "decoder": [Decoded],
    "esp": [lambda: ESP(12), lambda: ESP(12, 17, 2, separable=True)],
    "esp_stage": [lambda: ESPStage(ESP(12), ESP(12, separable=True))],
    "global_max_pool": [lambda: GlobalPooling(12, 4, "max")],
    "image_pyramid": [espnet],
    "inverted_residual": [lambda: MRB(12), lambda: InvertedResidual(12, 4, 1)],
    "mpfa": [lambda: MPFA(12, 32)],
    "pooling_transformer": [lambda: PoolingTransformer(12, 4, "conv", 8, 2)],
    "resize_grids": [lambda: Projected(False)],
    "separable_decoder": [SeparablyDecoded],
    "trunk": [mpfanet],
}


def results(module, x):
    """A training step's output, gradients and statistics, then inference, plain and frozen."""
    out = module.train()(x := x.clone().requires_grad_())
    grad_x, *grads = torch.autograd.grad(out, [x, *module.parameters()], upstream(out))
    joined = torch.cat([tensor.flatten() for tensor in grads])
    state = torch.cat([t.flatten() for t in module.state_dict().values() if t.is_floating_point()])
    with torch.no_grad():
        return out.detach(), grad_x, joined, state, module.eval()(x), mbaops.freeze(module)(x)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in FORMS for name in candidates()[op]])
def test_a_forced_form_runs_and_equals_the_definition(op, name):
    with force(**{op: name}), explain() as decisions:
        for build in FORMS[op]:
            for layout in (torch.contiguous_format, CHANNELS_LAST):
                module, x = randomised(build()), torch.randn(5, 12, 17, 19).to(memory_format=layout)
                for layer in module.modules():
                    if isinstance(layer, nn.Dropout):
                        layer.p = 0
                single = copy.deepcopy(module).float()
                with mbaops.use_reference():
                    expected = results(copy.deepcopy(module), x.double())
                for found, wanted in zip(results(module, x.double()), expected, strict=True):
                    assert error(found, wanted) < 1e-9
                # Some forms exist only in float32, where gradients suffer from the ReLUs' kinks.
                found = results(single, x)
                assert max(error(found[i], expected[i]) for i in (0, 3, 4, 5)) < 1e-4
    assert (op, name, "forced") in {(d.op, d.candidate, d.reason) for d in decisions}
