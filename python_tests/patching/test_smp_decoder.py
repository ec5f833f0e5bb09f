"""smp's DeepLabV3+ decoder, which `patch` makes convolve before it upsamples."""

import copy

import pytest
import torch
from segmentation_models_pytorch.decoders.deeplabv3.decoder import DeepLabV3PlusDecoder
from torch import nn

import mbaops
from mbaops.selection import explain


def decoders():
    """A stock decoder in float64 and a patched one. SiLU has no kink that rounding could cross."""
    stock = DeepLabV3PlusDecoder((3, 4, 6, 8, 16), 5, 20, (1, 2, 3), 16, True, 0.0)
    for parent in list(stock.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.ReLU):
                setattr(parent, name, nn.SiLU())
            elif isinstance(layer, nn.BatchNorm2d):
                for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                    nn.init.uniform_(tensor, 0.5, 1.5)
    patched = copy.deepcopy(stock).to(memory_format=torch.channels_last)
    mbaops.patch(patched)
    return stock.double(), patched


def features():
    skip, context = torch.randn(3, 28, 36, 6), torch.randn(3, 7, 9, 16)
    return [None, None, skip.permute(0, 3, 1, 2), context.permute(0, 3, 1, 2)]


def results(decoder, maps, dtype):
    maps = [m if m is None else m.detach().to(dtype).requires_grad_() for m in maps]
    out = decoder(maps)
    if not out.requires_grad:
        return [out]
    upstream = torch.arange(out.numel()).cos().view(out.shape).to(dtype)
    grads = torch.autograd.grad(out, [*maps[2:], *decoder.parameters()], upstream)
    return [out, *grads, *decoder.buffers()]


def compare(stock, patched, maps):
    """Asserts that all results agree, and returns whether the taps came first."""
    with explain() as decisions:
        found = results(patched, maps, torch.float32)
    for actual, expected in zip(found, results(stock, maps, torch.float64), strict=True):
        assert (actual - expected).double().norm() <= 1e-4 * expected.double().norm()
    return ("separable_decoder", "taps") in {(d.op, d.candidate) for d in decisions}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("align_corners", [True, False])
def test_outputs_gradients_and_statistics_equal_stocks(training, align_corners):
    stock, patched = decoders()
    stock.up.align_corners = patched.up.align_corners = align_corners
    assert compare(stock.train(training), patched.train(training), features())


EDITS = {
    "weight": (True, lambda d: d.block2[0][0].weight.mul_(2)),
    "statistics": (True, lambda d: d.block2[1].running_mean.add_(1)),
    "eps": (True, lambda d: setattr(d.block2[1], "eps", 0.5)),
    "no norm": (True, lambda d: d.block2.set_submodule("1", nn.Identity())),
    "nearest": (False, lambda d: setattr(d, "up", nn.Upsample(scale_factor=4))),
    "padding": (False, lambda d: setattr(d.block2[0][0], "padding_mode", "reflect")),
    "hooked up": (False, lambda d: d.up.register_forward_hook(lambda m, x, y: 2 * y)),
    "hooked block": (False, lambda d: d.block2.register_forward_hook(lambda m, x, y: 2 * y)),
    "hooked 1x1": (False, lambda d: d.block2[0][1].register_forward_hook(lambda m, x, y: 2 * y)),
}


@pytest.mark.parametrize("name", EDITS)
@torch.no_grad()
def test_an_edit_of_a_frozen_decoder_takes_effect(name):
    (stock, patched), (keeps_taps, edit), maps = decoders(), EDITS[name], features()
    frozen = mbaops.freeze(nn.Sequential(patched))[0]
    assert compare(stock.eval(), frozen, maps)
    edit(stock), edit(frozen)
    assert compare(stock, frozen, maps) == keeps_taps


def test_the_decoder_compiles_in_one_graph():
    stock, patched = decoders()
    compiled, maps = torch.compile(patched, fullgraph=True, backend="aot_eager"), features()
    compare(stock, compiled, maps)
