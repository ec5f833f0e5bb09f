"""The forms in which `Predictor` takes images, and which of them run together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mbaops.data.pixels import ImageLike, Pixels, describe_bands, read_pixels
from mbaops.errors import InputError
from mbaops.models.config import Preprocessing

Image = ImageLike | Tensor
Images = Image | Sequence[Image]


def is_stack(images: Any) -> bool:
    return isinstance(images, np.ndarray | Tensor) and images.ndim == 4


def read_any(image: Image, preprocessing: Preprocessing) -> Pixels:
    """As `read_pixels`, which also takes a tensor (H, W) or (bands, H, W)."""
    if not isinstance(image, Tensor):
        return read_pixels(image, preprocessing)
    most = max(4, preprocessing.max_bands or preprocessing.in_channels)
    if image.dim() not in (2, 3) or (image.dim() == 3 and len(image) > most):
        raise InputError(
            "an image tensor is (H, W) or (bands, H, W), and the model takes "
            f"{describe_bands(preprocessing.in_channels)}; got {tuple(image.shape)}"
        )
    image = image.detach().cpu()
    image = image.float() if image.is_floating_point() else image
    return read_pixels(
        (image.permute(1, 2, 0) if image.dim() == 3 else image).numpy(), preprocessing
    )


def in_groups(
    images: Iterable[Pixels], most_pixels: int, least_each: int
) -> Iterator[list[Pixels]]:
    """Runs of images of one shape and type. An image counts as at least `least_each` pixels."""
    group: list[Pixels] = []
    for image in images:
        values = image.values
        if group and (values.shape, values.dtype) != (group[0].values.shape, group[0].values.dtype):
            yield group
            group = []
        group.append(image)
        if (len(group) + 1) * max(values.shape[0] * values.shape[1], least_each) > most_pixels:
            yield group
            group = []
    if group:
        yield group
