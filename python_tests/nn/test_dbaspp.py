import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mbaops.nn import DBASPP
from mbaops.nn.gridding import GriddingWarning, gridding_report
from python_tests.nn.fused_paths import (
    assert_paths_agree,
    assert_second_gradients_agree,
    randomised,
)


def by_the_paper(module, x):
    def block(layer, x):
        x = layer.conv(x)
        return layer.act(x if layer.norm is None else layer.norm(x))

    outs = [x]
    for layer in module.layers:
        reduced = block(layer.reduce, torch.cat(outs, 1) if module.dense else x)
        outs.append(block(layer.project, layer.depthwise(reduced)))
    for pool, bins in zip(module.pools, module.bins, strict=True):
        grid = block(pool, F.adaptive_max_pool2d(x, bins))
        outs.append(F.interpolate(grid, x.shape[2:], mode="bilinear"))
    return torch.cat(outs, 1)


def test_the_papers_size():
    module = DBASPP(256)
    assert module.out_channels == 768
    assert sum(p.numel() for p in module.parameters()) == 175_872


@pytest.mark.parametrize("options", [{}, {"norm": True}, {"dense": False, "bins": ()}], ids=str)
@pytest.mark.parametrize("size", [(27, 23), (13, 22), (2, 1)])
def test_equals_its_definition(options, size):
    assert_paths_agree(randomised(DBASPP(12, **options)), torch.randn(3, 12, *size), by_the_paper)


class Projected(nn.Module):
    def __init__(self, bias, **options):
        super().__init__()
        self.context = DBASPP(12, **options)
        self.conv = nn.Conv2d(self.context.out_channels, 5, 1, bias=bias)

    def forward(self, x):
        return self.context.project(x, self.conv)


@pytest.mark.parametrize(
    "options", [{"bias": False}, {"bias": True}, {"bias": False, "dense": False}], ids=str
)
@pytest.mark.parametrize("size", [(27, 23), (9, 14)])
def test_projecting_equals_the_convolution_of_the_output(options, size):
    module, x = randomised(Projected(**options)), torch.randn(2, 12, *size)
    assert_second_gradients_agree(module, x)
    assert_paths_agree(module, x, lambda module, x: module.conv(by_the_paper(module.context, x)))


def test_trains_after_running_in_inference_mode():
    module, x = DBASPP(8), torch.randn(1, 8, 31, 29)
    with torch.inference_mode():
        expected = module(x)
    out = module(x.requires_grad_())
    out.sum().backward()
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("rates", [(1,), (1, 1, 1), (1, 2, 3), (1, 2, 5), (1, 2, 5, 9), (5, 1, 2)])
def test_rates_that_cover_every_pixel(rates):
    assert gridding_report(rates) is None


@pytest.mark.parametrize(
    ("rates", "reason"),
    [((2, 4, 8), "share the factor 2"), ((1, 2, 9), "M_2 = 5"), ((2, 3), "the smallest is 2")],
)
def test_gridding_is_reported(rates, reason):
    with pytest.warns(GriddingWarning, match=reason):
        DBASPP(8, rates)


@pytest.mark.filterwarnings("error")
def test_parallel_layers_form_no_cascade():
    assert DBASPP(8, (6, 12, 18), dense=False).out_channels == 22


def test_bad_rates():
    with pytest.raises(ValueError, match="positive rates"):
        DBASPP(8, rates=(1, 0))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_under_autocast_the_input_passes_through_unrounded(requires_grad):
    x = torch.randn(1, 8, 40, 40, requires_grad=requires_grad)
    with torch.autocast("cpu"):
        out = DBASPP(8)(x)
    torch.testing.assert_close(out[:, :8], x, rtol=0, atol=0)
