import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import mbaops
from mbaops.nn import CARAFEPack


def test_state_dict_is_that_of_mmcv():
    module = CARAFEPack(32, 2, up_group=4)
    assert {name: tuple(value.shape) for name, value in module.state_dict().items()} == {
        "channel_compressor.weight": (64, 32, 1, 1),
        "channel_compressor.bias": (64,),
        "content_encoder.weight": (400, 64, 3, 3),
        "content_encoder.bias": (400,),
    }
    assert module.content_encoder.weight.std().item() == pytest.approx(0.001, rel=0.05)


def test_is_shuffle_softmax_and_carafe():
    module, x = CARAFEPack(6, 3, 3, 2, encoder_dilation=2), torch.randn(2, 6, 5, 7)
    torch.nn.init.normal_(module.content_encoder.weight, std=0.1)
    logits = F.pixel_shuffle(module.content_encoder(module.channel_compressor(x)), 3)
    masks = logits.view(2, 2, 9, 15, 21).softmax(2).view(2, 18, 15, 21)
    expected = mbaops.reference.carafe(x, masks, 3, 2, 3)
    for twin in (
        module,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        mbaops.freeze(module),
    ):
        torch.testing.assert_close(twin(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"up_kernel": 4}, "up_kernel must be odd"), ({"up_group": 5}, "up_group must divide")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        CARAFEPack(8, 2, **options)
