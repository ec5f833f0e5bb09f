"""One image in, one prediction out."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from mbaops.data.images import MAX_PIXELS, read_image
from mbaops.errors import InputError
from mbaops.inference.overlay import overlay
from mbaops.inference.preprocessing import preprocess
from mbaops.inference.tiling import blended_tiles
from mbaops.models import config_of, load
from mbaops.ops.upsample import upsample_argmax
from mbaops.patching.freezing import freeze

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

WHOLE_IMAGE_PIXELS = 2048 * 1024
DEFAULT_TILE = 1024
SMALLEST_TILE = 32


class Predictor:
    """A frozen copy of a model, with its preprocessing.

    `model` is a model folder, a Hub id, or a model from `create_model` or `load`. Images of more
    than 2048x1024 pixels are predicted in blended tiles of 1024 pixels a side; with `tile`, every
    image that is larger than that is.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        device: str | torch.device = "auto",
        tile: int | None = None,
    ) -> None:
        if tile is not None and tile < SMALLEST_TILE:
            raise InputError(f"tile must be at least {SMALLEST_TILE} pixels, got {tile}")
        self.tile = tile
        self.device = choose_device(device)
        if not isinstance(model, nn.Module):
            model = load(model)
        self.config = config_of(model)
        self.model: Any = freeze(model).to(self.device, torch.float32)

        self._id_type = np.min_scalar_type(
            max(self.config.num_outputs - 1, self.config.void_id or 0)
        )

    def __call__(self, image: ImageLike) -> np.ndarray:
        """Predicts from a path, a PIL image, or an RGB or grey array with channels last.

        | Task           | Result                                                            |
        | segmentation   | (H, W) class ids, uint8 or uint16; void is an id past the classes |
        | multilabel     | (classes, H, W) booleans                                          |
        | classification | (classes,) probabilities                                          |
        """
        return self.predict_pixels(as_pixels(image))

    @torch.inference_mode()
    def predict_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """As calling the predictor, for an array in the form that `read_image` returns."""
        height, width = pixels.shape[:2]
        if self.config.task == "classification":
            logits = self.model(self._input(pixels))[0, : self.config.num_classes]
            return logits.softmax(0).cpu().numpy()
        tile = self._tile_for(height, width)
        if tile is None:
            return self._decide(self.model.logits(self._input(pixels))[0], (height, width))

        def score(rows: slice, columns: slice) -> Tensor:
            return self.model(self._input(pixels[rows, columns]))[0]

        if self.config.task == "multilabel":
            mask = np.empty((self.config.num_classes, height, width), bool)
        else:
            mask = np.empty((height, width), self._id_type)
        for rows, columns, scores in blended_tiles(score, height, width, tile):
            mask[..., rows, columns] = self._decide(scores, (scores.shape[1], scores.shape[2]))
        return mask

    def overlay(self, image: ImageLike, mask: np.ndarray) -> np.ndarray:
        """The image with `mask` painted over it in the model's colours, as RGB uint8."""
        pixels = as_pixels(image)
        if mask.shape[-2:] != pixels.shape[:2]:
            raise InputError(f"a mask of shape {mask.shape} for an image of {pixels.shape[:2]}")
        return overlay(pixels, mask, self.config.palette)

    def _tile_for(self, height: int, width: int) -> int | None:
        if self.config.preprocessing.size is not None:
            return None
        if self.tile is None:
            return DEFAULT_TILE if height * width > WHOLE_IMAGE_PIXELS else None
        return self.tile if max(height, width) > self.tile else None

    def _input(self, pixels: np.ndarray) -> Tensor:
        images = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(self.device)
        return preprocess(images.permute(2, 0, 1)[None], self.config.preprocessing)

    def _decide(self, scores: Tensor, size: tuple[int, int]) -> np.ndarray:
        """The mask at `size` for scores (outputs, h, w)."""
        if self.config.task == "multilabel":
            present = [
                F.interpolate(plane[None, None], size, mode="bilinear")[0, 0] > 0
                for plane in scores[: self.config.num_classes]
            ]
            return torch.stack(present).cpu().numpy()
        mask = upsample_argmax(scores[None], size)[0].cpu().numpy().astype(self._id_type)
        if self.config.void_id is not None:
            mask[mask >= self.config.num_classes] = self.config.void_id
        return mask


def choose_device(device: str | torch.device) -> torch.device:
    """The named device, checked; "auto" is the GPU where there is one."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot use the device {device!r}: {reason}") from error


def as_pixels(image: ImageLike) -> np.ndarray:
    """RGB (H, W, 3) on the scale 0 to 255. Arrays are uint8, uint16, or floats from 0 to 1."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        return read_image(image)
    if not isinstance(image, np.ndarray):
        raise InputError(f"expected a path, a PIL image or an array, got {type(image).__name__}")

    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise InputError(f"an image array is (H, W) or (H, W, 1, 3 or 4), got {image.shape}")
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise InputError(f"an image of {image.shape} is over the limit of {MAX_PIXELS:,} pixels")
    pixels = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        return pixels.astype(np.float32) / 257
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        return pixels.astype(np.float32) * 255
    raise InputError(
        "an image array is uint8, uint16, or floating point from 0 to 1; "
        f"got {pixels.dtype} from {pixels.min()} to {pixels.max()}"
    )
