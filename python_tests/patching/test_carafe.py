import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mbaops


class CARAFE(nn.Module):
    """Stands in for mmcv's layer, which has no CPU path."""

    __module__ = "mmcv.ops.carafe"

    def __init__(self):
        super().__init__()
        self.kernel_size, self.group_size, self.scale_factor = 5, 4, 2

    def forward(self, features, masks):
        raise RuntimeError("implementation for device cpu not found")


class CARAFEPack(nn.Module):
    __module__ = "mmcv.ops.carafe"

    def __init__(self):
        super().__init__()
        self.up_kernel, self.up_group, self.scale_factor = 3, 2, 2
        self.channel_compressor = nn.Conv2d(8, 6, 1)
        self.content_encoder = nn.Conv2d(6, 2 * 9 * 4, 3, padding=1)

    def forward(self, x):
        masks = F.pixel_shuffle(self.content_encoder(self.channel_compressor(x)), 2)
        masks = masks.unflatten(1, (2, 1, 9)).softmax(3)
        windows = F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:])
        windows = F.interpolate(windows, scale_factor=2).unflatten(1, (2, 4, 9))
        return (windows * masks).sum(3).flatten(1, 2)


def test_carafe_runs_on_the_cpu_until_unpatched():
    layer, features, masks = CARAFE(), torch.randn(2, 8, 3, 3), torch.rand(2, 100, 6, 6)
    assert mbaops.patch(layer).replaced == {"": "mmcv CARAFE"}
    torch.testing.assert_close(
        layer(features, masks), mbaops.reference.carafe(features, masks, 5, 4)
    )
    with pytest.raises(RuntimeError, match="cpu not found"):
        mbaops.unpatch(layer)(features, masks)


def test_carafe_pack_keeps_its_result_and_gradients():
    layer, x = CARAFEPack(), torch.randn(2, 8, 5, 6, requires_grad=True)

    def results():
        out = layer(x)
        return out, torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    expected = results()
    assert mbaops.patch(layer).replaced == {"": "mmcv CARAFEPack"}
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)


def test_variants_of_carafe_are_left_alone():
    class Sharpened(CARAFEPack):
        def kernel_normalizer(self, mask):
            return mask

    namesake = type("CARAFE", (nn.Module,), {})
    report = mbaops.patch(nn.ModuleList([Sharpened(), namesake()]))
    assert not report.replaced and report.skipped["0"] == "Sharpened has its own kernel_normalizer"
