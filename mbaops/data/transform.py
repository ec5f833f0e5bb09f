"""The user's own augmentation: albumentations', torchvision's, or a plain function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from mbaops.data.annotations import UNLABELLED
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.seeding import seeded
from mbaops.data.torch_datasets import channels_last
from mbaops.errors import InputError

Transform = Callable[..., Any]
_Pair = tuple[np.ndarray, np.ndarray | None]

# Floating-point pixels that pass this value are on the scale 0 to 255, and others 0 to 1.
_LARGEST_FRACTION = 16
# Noise and brightness take few pixels out of this range, and normalising takes many.
_PLAUSIBLE, _MOST_STRAYS = (-0.3, 1.6), 0.02


class UserTransform:
    """Runs `function` on pixels and labels in the form that `Dataset.load` gives them.

    The function gets the image as (H, W, bands), in uint8 or in float32 from 0 to 1, and a mask in
    which 255 marks what is ignored, or -100 if 255 is a class. A classifier's mask is None.
    `examples` show the scale of what it returns, and `size` is the one that it gives them all, if
    that is a new one.
    """

    def __init__(self, function: Transform, classes: int, examples: Sequence[_Pair]) -> None:
        if not callable(function):
            raise InputError(f"transform must be a function, got {function!r:.80}")
        self.function, self.classes = function, classes
        self._call = _calling_convention(function)
        images = [self._run(*example, seed)[0] for seed, example in enumerate(examples)]
        floats = [image for image in images if image.dtype != np.uint8]
        self._white = 255 if any(image.max() > _LARGEST_FRACTION for image in floats) else 1
        low, high = np.multiply(_PLAUSIBLE, self._white)
        if any(np.mean((image < low) | (image > high)) > _MOST_STRAYS for image in floats):
            raise InputError(
                "the transform seems to normalise the images; leave that step out, as mbaops "
                "normalises them itself, in training and in prediction alike"
            )
        sizes = {image.shape[:2] for image in images}
        is_new = len(sizes) == 1 and sizes != {image.shape[:2] for image, _ in examples}
        self.size: tuple[int, int] | None = sizes.pop() if is_new else None

    def __call__(self, pixels: np.ndarray, labels: np.ndarray | None, seed: int) -> _Pair:
        image, labels = self._run(pixels, labels, seed)
        if image.dtype != np.uint8:
            image = (image * (255 / self._white)).clip(0, 255)
            image = image.round() if pixels.dtype == np.uint8 else image
        return np.ascontiguousarray(image, pixels.dtype), labels

    def _run(self, pixels: np.ndarray, labels: np.ndarray | None, seed: int) -> _Pair:
        values = 2 if labels is not None and labels.ndim == 3 else self.classes
        ignored, kind = (UNLABELLED, np.uint8) if values <= UNLABELLED else (IGNORED, np.int32)
        mask = None if labels is None else np.where(labels == IGNORED, np.int16(ignored), labels)
        given = pixels.copy() if pixels.dtype == np.uint8 else pixels / 255
        with seeded(seed):
            # Albumentations has generators of its own.
            getattr(self.function, "set_random_seed", lambda _: None)(seed)
            result = self._call(given, None if mask is None else mask.astype(kind))
        if isinstance(result, Mapping) and "image" in result:
            result = result["image"], result.get("mask")
        if labels is None and not isinstance(result, tuple | list):
            result = result, None
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError(
                "a transform returns (image, mask), or a dict with those keys; "
                f"got {type(result).__name__}"
            )
        image = _with_channels(result[0], pixels.shape[2], "image")
        if image.dtype.kind != "f":
            image = image.clip(0, 255).astype(np.uint8, copy=False)
        elif not np.isfinite(image).all():
            raise InputError("the transform returned an image with NaN or infinite values")
        if labels is None:
            return image, None

        mask = _with_channels(result[1], labels.shape[2] if labels.ndim == 3 else 1, "mask")
        if mask.shape[:2] != image.shape[:2]:
            raise InputError(
                f"the transform returned an image of {image.shape[:2]} and a mask of "
                f"{mask.shape[:2]}; it must crop and resize both"
            )
        is_ignored = (mask == ignored) | (mask < 0)
        is_stray = mask >= values if mask.dtype.kind != "f" else (mask >= values) | (mask % 1 != 0)
        if (strays := mask[is_stray & ~is_ignored]).size:
            raise InputError(
                f"the transform put the value {strays[0]:g} into a mask, which is no class; "
                f"resize masks by the nearest pixel, and pad them with {ignored}"
            )
        moved = mask.astype(labels.dtype)
        moved[is_ignored] = IGNORED
        return image, moved if labels.ndim == 3 else moved[..., 0]


def _calling_convention(function: Transform) -> Callable[[np.ndarray, np.ndarray | None], Any]:
    def by_keyword(image: np.ndarray, mask: np.ndarray | None) -> Any:
        return function(image=image) if mask is None else function(image=image, mask=mask)

    def as_torchvision(image: np.ndarray, mask: np.ndarray | None) -> Any:
        """Its transforms pass arrays through unchanged, and tell a mask by its type."""
        from torchvision import tv_tensors

        def planes(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)

        masks = [] if mask is None else [tv_tensors.Mask(planes(mask))]
        return function(tv_tensors.Image(planes(image)), *masks)

    home = type(function).__module__
    if home.startswith("torchvision.transforms.v2"):
        return as_torchvision
    if isinstance(function, torch.nn.Module):
        signature = inspect.signature(function.forward)
    else:
        signature = inspect.signature(function)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    is_open = kinds >= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    for arguments, keywords, call in (
        ((0, 0), {}, by_keyword if is_open else function),
        ((), {"image": 0, "mask": 0}, by_keyword),
    ):
        with suppress(TypeError):
            signature.bind(*arguments, **keywords)
            return call
    raise InputError(f"a transform takes an image and its mask, but this one takes {signature}")


def _with_channels(value: Any, channels: int, role: str) -> np.ndarray:
    """Albumentations' ToTensorV2 leaves the channels of a mask last."""
    array = channels_last(value, role)
    if array.shape[2] != channels:
        is_tensor = isinstance(value, torch.Tensor)
        array = np.moveaxis(array, 2, 0) if is_tensor else np.moveaxis(array, 0, 2)
    if array.shape[2] != channels:
        shape = tuple(np.shape(value))
        raise InputError(f"the transform's {role} has the shape {shape}, not {channels} channel(s)")
    return array
