import numpy as np
import pytest

from mbaops.data.augment import augment
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import Augmentation


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(1, 1), (20, 63), (90, 70)])
def test_labels_follow_the_image_and_padding_is_ignored(shape, dtype):
    rows, columns = np.indices(shape)
    image = np.dstack([rows, columns, np.zeros(shape)]).astype(dtype)
    labels = np.dstack([rows, columns]).astype(np.int16)
    settings, random = Augmentation(scale=(0.3, 3), color=0, shift=4), np.random.default_rng(0)
    for _ in range(40):
        crop, moved = augment(image, labels, (32, 40), settings, random)
        assert crop.shape == (32, 40, 3)
        is_image = crop[..., 2] == 0
        assert np.array_equal(moved[..., 0] != IGNORED, is_image)
        assert np.abs(crop[is_image][:, :2] - moved[is_image]).max() <= 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_colour_changes_stay_in_range(dtype):
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3)).astype(dtype)
    settings = Augmentation(scale=(1, 1), flip=False, color=0.9)
    changed, _ = augment(image, None, (8, 8), settings, np.random.default_rng(1))
    assert 0 <= changed.min() <= changed.max() <= 255
    assert np.abs(changed.astype(float) - image).mean() > 5
