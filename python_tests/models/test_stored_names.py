"""Model folders and checkpoints hold weights by name and optimiser state by position.

A digest that changes means that stored files no longer open: add a migration, and a format version.
"""

import zlib

import pytest
import torch

import mbaops

FORMAT_1 = {
    "deeplabv3plus": 3548505577,
    "deeplabv3plus_wide": 853063177,
    "deeplabv3plus_mba": 1681268699,
    "espnet": 3643249103,
    "espnet_dbaspp": 1352735311,
    "googlenet": 324868637,
    "mpfanet": 2850315259,
}


def digest(name):
    with torch.device("meta"):
        tensors = mbaops.create_model(name, 21).state_dict()
    return zlib.crc32(repr([(key, tuple(t.shape)) for key, t in tensors.items()]).encode())


@pytest.mark.parametrize("name", FORMAT_1)
def test_names_shapes_and_order_are_those_of_format_1(name):
    assert digest(name) == FORMAT_1[name]
