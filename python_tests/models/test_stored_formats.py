"""Model folders of format 1 open, and their weights keep their meaning.

Folders and checkpoints hold weights by name, and optimiser state by position. Every figure here is
from mbaops 0.1.0 (commit f2b575c). One that changes calls for a migration and a new format version.
"""

import json
import zlib

import pytest
import safetensors.torch
import torch

import mbaops
from python_tests.models.format_1 import seeded, seeded_weights

FORMAT_1 = {
    "deeplabv3plus": 3548505577,
    "deeplabv3plus_wide": 853063177,
    "deeplabv3plus_mba": 1681268699,
    "espnet": 3643249103,
    "espnet_dbaspp": 1352735311,
    "googlenet": 324868637,
    "mpfanet": 2850315259,
}

CONFIG = """{"format_version": 1, "architecture": "%s", "num_outputs": 2, "options": %s,
  "task": "%s", "class_names": ["0", "1"], "palette": [[0, 0, 0], [128, 0, 0]],
  "preprocessing": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225],
    "channel_order": "rgb", "size": null}, "ignore_index": 255, "metadata": {}}"""
DEEPLAB = '{"backbone": "test_resnet", "output_stride": 16, "rates": null, '
#: The options as a folder records them, and four projections of the logits.
FOLDERS = {
    "deeplabv3plus": (
        DEEPLAB + '"caps": false, "aggregator": "conv"}',
        [1.89557, -8.51887, 39.5928, -22.3322],
    ),
    "deeplabv3plus_wide": (
        DEEPLAB + '"caps": false, "aggregator": "mrb"}',
        [-7.13595, -10.5743, 23.0182, -31.685],
    ),
    "deeplabv3plus_mba": (
        DEEPLAB + '"caps": true, "aggregator": "omrb", "branches": ["carafe_avg", "carafe_max", '
        '"carafe_conv", "ppt_avg", "ppt_max", "ppt_conv"]}',
        [-2.06782, -13.5022, 37.2561, -22.8974],
    ),
    "espnet": ('{"p": 1, "q": 1, "decoder": "camvid"}', [7.61344, 16.0184, -49.6148, 44.9988]),
    "espnet_dbaspp": (
        '{"p": 1, "q": 1, "decoder": "cityscapes", "context": "dbaspp", "context_norm": null, '
        '"rates": null}',
        [-228.728, 778.546, 132.101, -603.812],
    ),
    "googlenet": ('{"aggregator": "conv"}', [-9.97542, -1.82199, -4.14472, -8.06264]),
    "mpfanet": (
        '{"backbone": "test_resnet", "output_stride": 8, "width": 128}',
        [24.0105, 59.8731, -41.2411, 46.6464],
    ),
}


def digest(name):
    with torch.device("meta"):
        tensors = mbaops.create_model(name, 21).state_dict()
    return zlib.crc32(repr([(key, tuple(t.shape)) for key, t in tensors.items()]).encode())


@pytest.mark.parametrize("name", FORMAT_1)
def test_names_shapes_and_order_are_those_of_format_1(name):
    assert digest(name) == FORMAT_1[name]


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_of_format_1_gives_the_logits_that_it_gave(name, tmp_path):
    options, expected = FOLDERS[name]
    task = "classification" if name == "googlenet" else "segmentation"
    (tmp_path / "config.json").write_text(CONFIG % (name, options, task))
    with torch.device("meta"):
        outline = mbaops.create_model(name, 2, **json.loads(options))
    safetensors.torch.save_file(seeded_weights(outline), tmp_path / "model.safetensors")

    with torch.no_grad():
        logits = mbaops.load(tmp_path)(100 * seeded("image", (2, 3, 50, 70))).flatten()
    found = seeded("projections", (4, len(logits))) @ logits
    assert (found - torch.tensor(expected)).norm() < 2e-4 * found.norm()
