"""Images in, masks or probabilities out."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mbaops.data.pixels import Pixels
from mbaops.errors import InputError
from mbaops.inference import decision
from mbaops.inference.batches import Image, Images, in_groups, is_stack, read_any
from mbaops.inference.overlay import overlay
from mbaops.inference.precision import Autocast, choose_dtype
from mbaops.inference.preprocessing import preprocess
from mbaops.inference.replay import Replays
from mbaops.inference.tiling import blended_tiles
from mbaops.models import as_network, load
from mbaops.ops.upsample import upsample_argmax
from mbaops.patching.freezing import freeze

WHOLE_IMAGE_PIXELS = 2048 * 1024
DEFAULT_TILE = 1024
SMALLEST_TILE = 32
# A CPU gains from a batch only while its maps stay in the cache.
_BATCH_PIXELS = {"cpu": 256 * 256}

#: Receives the logits (outputs, h, w) of the image's rows and columns, before they are resized.
OnLogits = Callable[[Tensor, slice, slice], None]


class Prediction(NamedTuple):
    """A classifier has no mask, so both of its fields hold its probabilities."""

    mask: np.ndarray
    probabilities: np.ndarray | None = None


class Predictor:
    """A frozen copy of a model, with its preprocessing.

    Args:
        model: a model folder, a Hub id, or any module that returns logits. A module that carries
            no config is given images that are normalised with ImageNet's mean and deviation.
        device: by default the GPU, if there is one. There, a size that repeats is replayed from
            a CUDA graph.
        tile: images with a longer side are predicted in blended tiles. By default, images of
            more than 2048x1024 pixels are, in tiles of 1024 pixels a side.
        dtype: bfloat16 and float16 run the model under autocast.
        threshold: the probability above which a binary model predicts class 1, or a multi-label
            model any class. By default it is a half.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        device: str | torch.device = "auto",
        tile: int | None = None,
        dtype: str | torch.dtype = "float32",
        threshold: float | None = None,
    ) -> None:
        if tile is not None and tile < SMALLEST_TILE:
            raise InputError(f"tile must be at least {SMALLEST_TILE} pixels, got {tile}")
        self.tile = tile
        self.device, self.dtype = choose_device(device), choose_dtype(dtype)
        self._autocast = None
        with torch.inference_mode(False):
            network = as_network(load(model) if isinstance(model, str | os.PathLike) else model)
            self.config = network.config
            self._cutoff = decision.threshold_logit(threshold, self.config)
            self.model: Any = freeze(network).to(self.device, torch.float32)
            if self.dtype != torch.float32:
                self.model = self._autocast = Autocast(self.model, self.device, self.dtype)
        self._replays = Replays(self.device) if self.device.type == "cuda" else None
        self._id_type = decision.id_type(self.config)
        self._is_exclusive = self.config.task != "multilabel"
        self._align_corners = decision.aligns_corners(network)

    def __call__(self, images: Images) -> Any:
        """The mask of an image, or the masks of a batch, as NumPy arrays.

        An image is a path, a PIL image, an array (H, W, bands) or a tensor (bands, H, W); one band
        needs no axis. Arrays and tensors hold what the file would, not normalised: uint8 from 0
        to 255, and other types in the model's `value_range`, or without one, uint16 up to 65535
        and floats up to 1. A list gives a list. A 4-D array or tensor gives one array.

        | Task           | Result for one image                                              |
        | segmentation   | (H, W) class ids, uint8 or uint16; void is an id past the classes |
        | multilabel     | (classes, H, W) booleans                                          |
        | classification | (classes,) probabilities                                          |

        A pixel without data is void, or has no label.
        """
        return self._each(images, probabilities=False)

    def probabilities(self, images: Images) -> Any:
        """Takes what calling does, and gives float32 (classes, H, W), or a classifier's (classes,).

        They sum to 1 over the classes, except for a multi-label model. Void outputs are left
        out, and a pixel without data has 0 for every class.
        """
        return self._each(images, probabilities=True)

    def predict_pixels(self, pixels: np.ndarray, on_logits: OnLogits | None = None) -> np.ndarray:
        """As calling the predictor, for an array in the form that `read_pixels` returns."""
        return self._predict(pixels[None], on_logits).mask[0]

    def predict_group(self, images: list[Pixels], probabilities: bool) -> list[Prediction]:
        """Predicts images of one shape and type in one pass."""
        values = [image.values for image in images]
        batch = values[0][None] if len(values) == 1 else np.stack(values)
        masks, stacked = self._predict(batch, probabilities=probabilities)
        results = [
            Prediction(mask, None if stacked is None else stacked[index])
            for index, mask in enumerate(masks)
        ]
        for image, result in zip(images, results, strict=True):
            if image.missing is not None and self.config.task != "classification":
                self._mark(result, image.missing)
        return results

    def overlay(self, image: Image, mask: np.ndarray) -> np.ndarray:
        """The image with `mask` painted over it in the model's colours, as RGB uint8."""
        pixels = read_any(image, self.config.preprocessing).values
        if mask.shape[-2:] != pixels.shape[:2]:
            raise InputError(f"a mask of shape {mask.shape} for an image of {pixels.shape[:2]}")
        return overlay(pixels, mask, self.config.palette)

    def _each(self, images: Any, probabilities: bool) -> Any:
        is_list, preprocessing = isinstance(images, list | tuple), self.config.preprocessing
        if is_stack(images) and len(images) == 0:
            raise InputError(f"a batch of shape {tuple(images.shape)} holds no image")
        given = images if is_list or is_stack(images) else [images]
        groups = in_groups(
            (read_any(image, preprocessing) for image in given),
            _BATCH_PIXELS.get(self.device.type, WHOLE_IMAGE_PIXELS),
            math.prod(preprocessing.size or ()),
        )
        results: Any = (
            result.probabilities if probabilities else result.mask
            for group in groups
            for result in self.predict_group(group, probabilities)
        )
        if is_list:
            return list(results)
        first = next(results)
        if not is_stack(images):
            return first
        stack = np.empty((len(images), *first.shape), first.dtype)
        stack[0] = first
        for index, result in enumerate(results, 1):
            stack[index] = result
        return stack

    def _mark(self, result: Prediction, missing: np.ndarray) -> None:
        mark = False if result.mask.dtype == bool else decision.no_data_id(self.config)
        if mark is not None:
            np.copyto(result.mask, mark, where=missing)
        if result.probabilities is not None:
            np.copyto(result.probabilities, 0, where=missing)

    @torch.inference_mode()
    def _predict(
        self, batch: np.ndarray, on_logits: OnLogits | None = None, probabilities: bool = False
    ) -> Prediction:
        """For pixels (N, H, W, C). Both fields of the result have the batch's axis."""
        if self.config.task == "classification":
            found = self._run(self._classify, batch).cpu().numpy()
            result = Prediction(found, found)
        elif on_logits or probabilities or self._tile_for(*batch.shape[1:3]):
            result = self._predict_by_region(batch, on_logits, probabilities)
        else:
            result = Prediction(self._to_array(self._run(self._predict_whole, batch)))
        if self._autocast:
            self._autocast.require_finite()
        return result

    def _predict_by_region(
        self, batch: np.ndarray, on_logits: OnLogits | None, probabilities: bool
    ) -> Prediction:
        count, height, width, _ = batch.shape
        planes, exclusive = (count, self.config.num_classes, height, width), self._is_exclusive
        mask = (
            np.empty((count, height, width), self._id_type) if exclusive else np.empty(planes, bool)
        )
        stored = np.empty(planes, np.float32) if probabilities else None

        def add(images: slice, rows: slice, columns: slice, logits: Tensor) -> None:
            region = mask[images][..., rows, columns]
            region[:] = self._to_array(self._decide(logits, region.shape[-2:]))
            if stored is not None:
                out = torch.from_numpy(stored)[images, :, rows, columns]
                decision.store_probabilities(out, logits, self._align_corners, exclusive)
            if on_logits:
                on_logits(logits[0], rows, columns)

        if tile := self._tile_for(height, width):
            for one in (slice(index, index + 1) for index in range(count)):
                for rows, columns, scores in self._tiles(batch[one], tile):
                    add(one, rows, columns, scores[None])
        else:
            add(slice(None), slice(None), slice(None), self._run(self._logits, batch))
        return Prediction(mask, stored)

    def _tile_for(self, height: int, width: int) -> int | None:
        if self.config.preprocessing.size is not None:
            return None
        if self.tile is None:
            return DEFAULT_TILE if height * width > WHOLE_IMAGE_PIXELS else None
        return self.tile if max(height, width) > self.tile else None

    def _tiles(self, image: np.ndarray, tile: int) -> Iterator[tuple[slice, slice, Tensor]]:
        def score(rows: slice, columns: slice) -> Tensor:
            return self._run(self._scores, image[:, rows, columns])[0]

        return blended_tiles(score, image.shape[1], image.shape[2], tile)

    def _run(self, function: Callable[[Tensor], Tensor], batch: np.ndarray) -> Tensor:
        images = torch.from_numpy(np.require(batch, requirements=["C", "W"])).to(self.device)
        if self._replays is None:
            return function(images)
        return self._replays.call(function, images, self.model)

    def _input(self, images: Tensor) -> Tensor:
        return preprocess(images.permute(0, 3, 1, 2), self.config.preprocessing)

    def _scores(self, images: Tensor) -> Tensor:
        return self.model(self._input(images))

    def _classify(self, images: Tensor) -> Tensor:
        return self._scores(images)[:, : self.config.num_classes].float().softmax(1)

    def _logits(self, images: Tensor) -> Tensor:
        return decision.mask_logits(self.model, self._input(images))

    def _predict_whole(self, images: Tensor) -> Tensor:
        return self._decide(self._logits(images), images.shape[1:3])

    def _decide(self, logits: Tensor, size: tuple[int, ...]) -> Tensor:
        """The masks at `size` for logits (N, K, h, w), in the type that is cheapest to copy."""
        aligns = self._align_corners
        if not self._is_exclusive:
            planes = logits[:, : self.config.num_classes].split(1, 1)
            return torch.cat([decision.resized(p, size, aligns) > self._cutoff for p in planes], 1)
        # Not every device has uint16, and int16 holds the same bits.
        narrow = torch.uint8 if self._id_type == np.uint8 else torch.int16
        logits = decision.with_threshold(logits, self._cutoff)
        return upsample_argmax(logits, size, align_corners=aligns).to(narrow)

    def _to_array(self, masks: Tensor) -> np.ndarray:
        array = masks.cpu().numpy()
        if not self._is_exclusive:
            return array
        ids = array.view(self._id_type)
        if self.config.void_id is not None:
            ids[ids >= self.config.num_classes] = self.config.void_id
        return ids


def choose_device(device: str | torch.device) -> torch.device:
    """The named device, checked; "auto" is the GPU where there is one."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot use the device {device!r}: {reason}") from error
