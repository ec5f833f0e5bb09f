import pytest
import torch
import torch.nn.functional as F

import mbaops
from mbaops.nn.mpfa import MPFA
from python_tests.nn.fused_paths import assert_paths_agree, randomised
from python_tests.ops.contract import error


def by_the_paper(module, x):
    def block(layer, x):
        return layer.norm(layer.conv(x)).relu()

    outs = [block(layer, x) for layer in module.atrous]
    for layer in module.residuals:
        y = layer.reduce_norm(layer.reduce(x))
        hidden = F.relu6(layer.expand_norm(layer.expand(y)))
        hidden = F.relu6(layer.depthwise_norm(layer.depthwise(hidden)))
        outs.append(y + layer.project_norm(layer.project(hidden)))
    for layer, window in zip(module.pools, module.windows, strict=True):
        rows = [
            [cell.mean((2, 3)) for cell in band.split(window, 3)] for band in x.split(window, 2)
        ]
        grid = torch.stack([torch.stack(row, 2) for row in rows], 2)
        outs.append(F.interpolate(block(layer, grid), x.shape[2:], mode="bilinear"))
    return torch.cat([*outs, block(module.projection, x)], 1)


def test_the_papers_size():
    with torch.device("meta"):
        assert sum(p.numel() for p in MPFA(2048).parameters()) == 3_206_144


@pytest.mark.parametrize("size", [(26, 17), (3, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_equals_its_definition(size, layout):
    x = torch.randn(3, 10, *size).contiguous(memory_format=layout)
    out = assert_paths_agree(randomised(MPFA(10, 32)), x, by_the_paper)
    assert out.shape == (3, 32, *size)


def test_float32_kernels_at_real_widths():
    module, x = randomised(MPFA(96, 256)), torch.randn(2, 96, 27, 29, dtype=torch.float64)
    with mbaops.use_reference():
        expected = by_the_paper(module.eval(), x.requires_grad_())
    grad = torch.randn_like(expected)
    (expected_grad,) = torch.autograd.grad(expected, x, grad)
    single = x.detach().float().requires_grad_()
    out = module.float()(single)
    assert error(out.detach(), expected.detach()) < 1e-5
    assert error(torch.autograd.grad(out, single, grad.float())[0], expected_grad) < 1e-3
    assert error(mbaops.freeze(module)(single.detach()), expected.detach()) < 1e-5


def test_one_small_image_trains():
    module = MPFA(8, 16)
    module(torch.randn(1, 8, 5, 5)).sum().backward()
    assert all(p.grad.isfinite().all() for p in module.parameters())


def test_a_width_that_the_paths_cannot_share():
    with pytest.raises(ValueError, match="width must be a positive multiple of 16, got 100"):
        MPFA(8, 100)
