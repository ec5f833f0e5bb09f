import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from mbaops.data.layouts.layout import IGNORED
from mbaops.data.transform import UserTransform
from mbaops.errors import InputError

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.integers(0, 256, (6, 8, 3), np.uint8)
LABELS = RANDOM.choice(np.array([0, 1, 2, IGNORED], np.int16), (6, 8))
PLANES = RANDOM.choice(np.array([0, 1, IGNORED], np.int8), (6, 8, 2))


class Compose:
    """Is called, and answers, as albumentations' is with ToTensorV2 at its end."""

    def __call__(self, *args, force_apply=False, **data):
        assert not args
        result = {name: torch.from_numpy(array[:, ::-1].copy()) for name, array in data.items()}
        return result | {"image": result["image"].permute(2, 0, 1)}


def mirror(image, mask):
    return image[:, ::-1], None if mask is None else mask[:, ::-1]


@pytest.mark.parametrize(
    ("labels", "classes"), [(LABELS, 3), (LABELS, 300), (PLANES, 2), (None, 2)]
)
@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., :1].astype(np.float32)])
@pytest.mark.parametrize(
    "function",
    [
        mirror,
        Compose(),
        lambda *, image, mask=None: dict(zip(("image", "mask"), mirror(image, mask), strict=True)),
        lambda x, y: mirror(x.astype(np.float32), y),
        v2.Compose([v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)]),
    ],
)
def test_every_style_of_transform_does_the_same(function, image, labels, classes):
    moved = UserTransform(function, classes, [(image, labels)])(image, labels, 0)
    assert moved[0].dtype == image.dtype
    np.testing.assert_allclose(moved[0], image[:, ::-1], atol=1e-4)
    assert np.array_equal(moved[1], mirror(image, labels)[1])


def test_a_transform_that_crops_sets_the_size():
    cropping = UserTransform(lambda x, y: (x[:4, :5], y[:4, :5]), 3, [(IMAGE, LABELS)])
    assert (cropping.size, UserTransform(mirror, 3, [(IMAGE, LABELS)]).size) == ((4, 5), None)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x, "takes an image and its mask"),
        (lambda x, y: x, r"returns \(image, mask\)"),
        (lambda x, y: ((x / 255 - 0.45) / 0.22, y), "seems to normalise"),
        (lambda x, y: (x[:4], y), "crop and resize both"),
        (lambda x, y: (x, y / 2), "no class; resize masks by the nearest pixel"),
        (lambda x, y: (x[..., :2], y), "not 3 channel"),
    ],
)
def test_a_fault_is_named(function, cause):
    with pytest.raises(InputError, match=cause):
        UserTransform(function, 3, [(IMAGE, LABELS)])
