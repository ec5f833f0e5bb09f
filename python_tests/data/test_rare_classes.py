import numpy as np
import pytest
from PIL import Image

from mbaops.data.dataset import open_for_training
from mbaops.training.batches import Batches
from mbaops.training.config import TrainConfig


@pytest.fixture(scope="module")
def needles(tmp_path_factory):
    """A third of the images hold four pixels of class 2. Class 3 is only in validation."""
    folder, random = tmp_path_factory.mktemp("needles"), np.random.default_rng(0)
    for index, split in enumerate(["train"] * 30 + ["val"]):
        mask = np.zeros((64, 64), np.uint8)
        mask[32:] = 3 if split == "val" else 1
        mask[index : index + 2, 20:22] = 0 if index % 3 else 2
        for kind, pixels in (
            ("images", random.integers(0, 256, mask.shape, "u1")),
            ("masks", mask),
        ):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / split / f"{index}.png")
    return folder


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0.1), (0.5, 0.35, 0.65), (1, 0.9, 1)])
def test_that_share_of_the_crops_holds_the_rare_class(needles, share, least, most, multilabel):
    config = TrainConfig(batch=100, crop=16, scale=(1, 1), rare_crops=share)
    labels = Batches(open_for_training(needles, config, multilabel=multilabel), config)[0][1]
    is_rare = labels[:, 2] == 1 if multilabel else labels == 2
    assert least <= is_rare.flatten(1).any(1).float().mean() <= most
