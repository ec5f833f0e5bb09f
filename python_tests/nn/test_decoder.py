import pytest
import torch

from mbaops import freeze
from mbaops.nn.decoder import Decoder


@pytest.mark.parametrize(
    ("small", "large"), [((1, 1), (1, 1)), ((1, 2), (3, 7)), ((9, 5), (33, 20)), ((6, 7), (11, 14))]
)
def test_convolving_before_enlarging_is_exact(small, large):
    decoder = Decoder(5, 7, 6).eval()
    torch.nn.init.normal_(decoder.norm.bias)
    skip, context = torch.randn(2, 5, *large), torch.randn(2, 7, *small)
    torch.testing.assert_close(freeze(decoder)(skip, context), decoder(skip, context))
