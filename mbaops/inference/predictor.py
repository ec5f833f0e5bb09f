"""One image in, one prediction out."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops.data.pixels import ImageLike, read_pixels
from mbaops.errors import InputError
from mbaops.inference.overlay import overlay
from mbaops.inference.precision import Autocast, choose_dtype
from mbaops.inference.preprocessing import preprocess
from mbaops.inference.replay import Replays
from mbaops.inference.tiling import blended_tiles
from mbaops.models import config_of, load
from mbaops.ops.upsample import upsample_argmax
from mbaops.patching.freezing import freeze

WHOLE_IMAGE_PIXELS = 2048 * 1024
DEFAULT_TILE = 1024
SMALLEST_TILE = 32


class Predictor:
    """A frozen copy of a model, with its preprocessing.

    `model` is a model folder, a Hub id, or a model from `create_model` or `load`. Images of more
    than 2048x1024 pixels are predicted in blended tiles of 1024 pixels a side; with `tile`, every
    image that is larger than that is. A `dtype` of bfloat16 or float16 runs the model under
    autocast. On a GPU, a size that repeats is replayed from a CUDA graph.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        device: str | torch.device = "auto",
        tile: int | None = None,
        dtype: str | torch.dtype = "float32",
    ) -> None:
        if tile is not None and tile < SMALLEST_TILE:
            raise InputError(f"tile must be at least {SMALLEST_TILE} pixels, got {tile}")
        self.tile = tile
        self.device, self.dtype = choose_device(device), choose_dtype(dtype)
        if not isinstance(model, nn.Module):
            model = load(model)
        self.config = config_of(model)
        self._autocast = None
        with torch.inference_mode(False):
            self.model: Any = freeze(model).to(self.device, torch.float32)
            if self.dtype != torch.float32:
                self.model = self._autocast = Autocast(self.model, self.device, self.dtype)
        self._replays = Replays(self.device) if self.device.type == "cuda" else None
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
        return self.predict_pixels(self._pixels(image))

    @torch.inference_mode()
    def predict_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """As calling the predictor, for an array in the form that `read_pixels` returns."""
        tile = self._tile_for(*pixels.shape[:2])
        if tile is None:
            prediction = self._to_array(self._run(self._predict_whole, pixels))
        else:
            prediction = self._predict_tiled(pixels, tile)
        if self._autocast:
            self._autocast.require_finite()
        return prediction

    def overlay(self, image: ImageLike, mask: np.ndarray) -> np.ndarray:
        """The image with `mask` painted over it in the model's colours, as RGB uint8."""
        pixels = self._pixels(image)
        if mask.shape[-2:] != pixels.shape[:2]:
            raise InputError(f"a mask of shape {mask.shape} for an image of {pixels.shape[:2]}")
        return overlay(pixels, mask, self.config.palette)

    def _pixels(self, image: ImageLike) -> np.ndarray:
        return read_pixels(image, self.config.preprocessing).values

    def _tile_for(self, height: int, width: int) -> int | None:
        if self.config.preprocessing.size is not None or self.config.task == "classification":
            return None
        if self.tile is None:
            return DEFAULT_TILE if height * width > WHOLE_IMAGE_PIXELS else None
        return self.tile if max(height, width) > self.tile else None

    def _predict_tiled(self, pixels: np.ndarray, tile: int) -> np.ndarray:
        def score(rows: slice, columns: slice) -> Tensor:
            return self._run(self._scores, pixels[rows, columns])

        height, width = pixels.shape[:2]
        if self.config.task == "multilabel":
            mask = np.empty((self.config.num_classes, height, width), bool)
        else:
            mask = np.empty((height, width), self._id_type)
        for rows, columns, scores in blended_tiles(score, height, width, tile):
            mask[..., rows, columns] = self._to_array(self._decide(scores, scores.shape[1:]))
        return mask

    def _run(self, function: Callable[[Tensor], Tensor], pixels: np.ndarray) -> Tensor:
        image = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(self.device)
        if self._replays is None:
            return function(image)
        return self._replays.call(function, image, self.model)

    def _input(self, image: Tensor) -> Tensor:
        return preprocess(image.permute(2, 0, 1)[None], self.config.preprocessing)

    def _scores(self, image: Tensor) -> Tensor:
        return self.model(self._input(image))[0]

    def _predict_whole(self, image: Tensor) -> Tensor:
        if self.config.task == "classification":
            return self._scores(image)[: self.config.num_classes].float().softmax(0)
        return self._decide(self.model.logits(self._input(image))[0], image.shape[:2])

    def _decide(self, scores: Tensor, size: torch.Size) -> Tensor:
        """The mask at `size` for scores (outputs, h, w), in the type that is cheapest to copy."""
        if self.config.task == "multilabel":
            present = [
                F.interpolate(plane[None, None], size, mode="bilinear")[0, 0] > 0
                for plane in scores[: self.config.num_classes]
            ]
            return torch.stack(present)
        # Not every device has uint16, and int16 holds the same bits.
        narrow = torch.uint8 if self._id_type == np.uint8 else torch.int16
        return upsample_argmax(scores[None], size)[0].to(narrow)

    def _to_array(self, prediction: Tensor) -> np.ndarray:
        array = prediction.cpu().numpy()
        if self.config.task != "segmentation":
            return array
        mask = array.view(self._id_type)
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
