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
    settings = Augmentation(
        scale=(0.3, 3), color=0, shift=4, vertical_flip=True, quarter_turns=True
    )
    random = np.random.default_rng(0)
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


@pytest.mark.parametrize(
    ("flip", "vertical_flip", "quarter_turns", "views"),
    [
        (False, True, False, 2),
        (True, True, False, 4),
        (False, False, True, 4),
        (True, False, True, 8),
    ],
)
def test_flips_and_turns_give_each_view(flip, vertical_flip, quarter_turns, views):
    image, random = np.arange(4, dtype=np.uint8).reshape(2, 2, 1), np.random.default_rng(0)
    settings = Augmentation(
        scale=(1, 1), color=0, flip=flip, vertical_flip=vertical_flip, quarter_turns=quarter_turns
    )
    seen = {augment(image, None, (2, 2), settings, random)[0].tobytes() for _ in range(80)}
    assert len(seen) == views
    assert (image[::-1].tobytes() in seen) == (vertical_flip or views == 8)


@pytest.mark.parametrize("centre", [(0, 0), (50, 99), (199, 40)])
def test_a_crop_holds_the_pixel_that_it_is_centred_near(centre):
    image, labels = np.zeros((200, 100, 3), np.uint8), np.zeros((200, 100), np.int16)
    labels[centre], random = 1, np.random.default_rng(0)
    settings = Augmentation(scale=(1, 2), quarter_turns=True)
    for _ in range(20):
        _, moved = augment(image, labels, (16, 24), settings, random, centre=centre)
        assert (moved.min(), moved.max()) == (0, 1)
