"""Torch Datasets of (image, mask), read as if their items were files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from mbaops.data.annotations import UNLABELLED
from mbaops.data.class_files import ClassEntry, read_class_file
from mbaops.data.codes import NO_DATA
from mbaops.data.layouts.inventory import given_path
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.layouts.names import split_named
from mbaops.data.options import DataOptions
from mbaops.data.rasters import Raster, as_picture, raster_of
from mbaops.data.samples import Sample
from mbaops.data.seeding import seeded
from mbaops.errors import InputError, is_out_of_memory
from mbaops.models.config import Preprocessing, Task

_Items = Dataset[Any] | Sequence[Any]
TorchData = _Items | Mapping[str, _Items]
Normalization = tuple[Sequence[float] | float, Sequence[float] | float] | Literal[False] | None

_LABEL_KEYS = ("mask", "label", "labels", "annotation")
# Normalised values lie within this many deviations of zero.
_MOST_DEVIATIONS = 16
_ROUNDING = 1e-3


class TorchDatasets:
    """One Dataset, a pair for training and validation, or a mapping from the splits' names.

    `normalized` is the (mean, std) that they have applied, which reading undoes. Without it,
    images that look normalised are refused; False says that they hold raw values.
    """

    def __init__(self, data: TorchData, normalized: Normalization = None) -> None:
        self.splits: dict[str, Any]
        if isinstance(data, Mapping):
            self.splits = {split_named(str(name)) or name: items for name, items in data.items()}
        elif isinstance(data, tuple | list) and 0 < len(data) <= 3 and not _is_item(data[0]):
            self.splits = dict(zip(("train", "val", "test"), data, strict=False))
        else:
            self.splits = {UNSPLIT: data}
        for name, items in self.splits.items():
            if name not in (UNSPLIT, "train", "val", "test"):
                raise InputError(f"the splits of data are train, val and test, got {name!r}")
            is_indexed = hasattr(items, "__getitem__") and hasattr(items, "__len__")
            if not is_indexed or isinstance(items, IterableDataset | str | os.PathLike):
                raise InputError(
                    "data is a folder, or Datasets that have a length and take an index (of a "
                    f"DataLoader, pass its dataset); got {type(items).__name__}"
                )
            if not len(items):
                raise InputError(f"the Dataset for {name} is empty")
        self.is_raw = normalized is False
        self.statistics = None if normalized is None or self.is_raw else _statistics(normalized)

    def layout(self, options: DataOptions) -> Layout:
        """The first item settles the task. Class names are the Dataset's `class_names`, if any."""
        if options.images or options.masks or options.train_list or options.val_list:
            raise InputError("with Datasets as the data, leave out images, masks and the lists")
        first = next(iter(self.splits))
        task, values = self._read(first, 0, None)[1:]
        layout = Layout("torch Datasets", Path("Datasets"), task=task)
        labels = [values.shape[2] - 1 if task == "multilabel" else 0]
        for split, items in self.splits.items():
            for index in range(len(items)):
                read = partial(self._sample, split, index, task)
                labels.append(int(read()[1].item()) if task == "classification" else 0)
                name = f"item {index}" if split == UNSPLIT else f"{split} item {index}"
                layout.add(split, Sample(name, read, labels[-1]))

        items = self.splits[first]
        items = items.dataset if isinstance(items, torch.utils.data.Subset) else items
        names = getattr(items, "class_names", None)
        if names is None and task == "classification":
            names = getattr(items, "classes", None)
        if options.class_file:
            layout.classes = read_class_file(given_path(options.class_file))
        elif names is not None:
            layout.classes = [ClassEntry(str(name)) for name in names]
        elif task != "segmentation":
            count = max(options.classes or 0, max(labels) + 1)
            layout.classes = [ClassEntry(str(index)) for index in range(count)]
        if task != "segmentation" and len(layout.classes or []) <= max(labels):
            raise InputError(f"the Datasets have {max(labels) + 1} classes, and fewer names")
        return layout

    def keeping_normalization(self, preprocessing: Preprocessing) -> Preprocessing:
        """The preprocessing with which a model gets the very values that the Datasets gave."""
        assert self.statistics is not None
        low, high = np.array(preprocessing.value_range or (0, 1), float).T
        mean, std = (np.broadcast_to(each, preprocessing.in_channels) for each in self.statistics)
        return replace(
            preprocessing,
            mean=tuple(((mean - low) / (high - low)).tolist()),
            std=tuple((std / (high - low)).tolist()),
        )

    def _sample(self, split: str, index: int, task: Task) -> tuple[Raster, np.ndarray]:
        raster, _, values = self._read(split, index, task)
        return raster, values

    def _read(self, split: str, index: int, task: Task | None) -> tuple[Raster, Task, np.ndarray]:
        """Outside of a training batch, a Dataset's own augmentation is the same at each reading."""
        name = f"item {index} of the {split + ' ' if split != UNSPLIT else ''}Dataset"
        try:
            with seeded(index):
                image, mask = _pair(self.splits[split][index])
            found, values = _labels(_like_image(mask, image))
            raster = self._raster(image, None if found == "classification" else values.shape[:2])
        except Exception as error:  # The code is the user's, and so are its errors.
            if is_out_of_memory(error):
                raise
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"{name}: {kind}{error}") from error
        if task not in (None, found):
            raise InputError(f"{name} has labels for {found}, and the first item for {task}")
        return raster, found, values

    def _raster(self, image: Any, size: tuple[int, ...] | None) -> Raster:
        if isinstance(image, Image.Image):
            raster = replace(as_picture(raster_of(image)), orientation=1)
        else:
            bands = channels_last(image, "image")
            turned = np.moveaxis(bands, *((2, 0) if isinstance(image, torch.Tensor) else (0, 2)))
            is_turned = bands.shape[:2] != size and turned.shape[:2] == size
            raster = Raster(self._stored(turned if is_turned else bands))
        if size not in (None, raster.bands.shape[:2]):
            raise InputError(f"the image is {raster.bands.shape[:2]}, but its mask is {size}")
        return raster

    def _stored(self, bands: np.ndarray) -> np.ndarray:
        """What a file of this image would hold. ToTensor's floats become their 8 bits again."""
        if bands.dtype.kind != "f":
            return bands.astype(np.uint8) * 255 if bands.dtype == bool else bands
        if self.statistics is not None:
            mean, std = self.statistics
            if len(mean) not in (1, bands.shape[2]):
                raise InputError(f"has {bands.shape[2]} bands, and normalized has {len(mean)}")
            bands = bands * std + mean
            if bands.min() > -_ROUNDING and bands.max() < 1 + _ROUNDING:
                bands = bands.clip(0, 1)
        bands = bands.astype(np.float32, copy=False)
        low, high = float(bands.min()), float(bands.max())
        is_explained = self.is_raw or self.statistics is not None
        if not is_explained and -_MOST_DEVIATIONS < low < -0.25 and high < _MOST_DEVIATIONS:
            raise InputError(
                f"the image runs from {low:.2f} to {high:.2f}, so it seems to be normalised. Leave "
                "that step out, or pass normalized=(mean, std); for raw values, normalized=False"
            )
        if bands.shape[2] == 3 and low >= 0 and high <= 1:
            levels = (bands * 255).round()
            if np.abs(bands * 255 - levels).max() < _ROUNDING and (levels % 255).any():
                return levels.astype(np.uint8)
        return bands


def as_source(
    data: str | os.PathLike[str] | TorchData | None, normalized: Normalization
) -> str | os.PathLike[str] | TorchDatasets | None:
    """The `data` of `train` or `evaluate`, in the form that opening a data set takes."""
    if not (data is None or isinstance(data, str | os.PathLike)):
        return TorchDatasets(data, normalized)
    if normalized is not None:
        raise InputError("normalized describes torch Datasets, and data is not one")
    return data


def channels_last(value: Any, role: str) -> np.ndarray:
    """(H, W, channels) from a PIL image, an array, or a tensor, which has its channels first."""
    array = _array(value)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        given = f"the shape {array.shape}" if array.ndim else type(value).__name__
        raise InputError(
            f"the {role} is an array, a PIL image or a tensor in 2 or 3 dimensions, got {given}"
        )
    is_first = isinstance(value, torch.Tensor) and array.ndim == 3
    return np.moveaxis(array, 0, 2) if is_first else np.atleast_3d(array)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _is_item(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and isinstance(value[0], np.ndarray | torch.Tensor | Image.Image)
    return isinstance(value, Mapping)


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    keys = [key for key in _LABEL_KEYS if key in item] if isinstance(item, Mapping) else []
    if not keys or "image" not in item:
        given = f"the keys {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise InputError(f"an item is (image, mask), or a dict with those keys; got {given}")
    return item["image"], item[keys[0]]


def _like_image(mask: Any, image: Any) -> Any:
    """A mask of three dimensions with its planes last, whichever end they were at.

    They are at the end that leaves a size that the image has, and at the shorter one if both do.
    """
    if isinstance(mask, Image.Image) or (array := _array(mask)).ndim != 3:
        return mask
    shape = image.size[::-1] if isinstance(image, Image.Image) else tuple(np.shape(image))
    both = (array, np.moveaxis(array, 0, 2))
    fitting = [planes for planes in both if planes.shape[:2] in (shape[:2], shape[1:])]
    return min(fitting, key=lambda planes: planes.shape[2], default=mask)


def _labels(mask: Any) -> tuple[Task, np.ndarray]:
    """The task, and the values as `Sample.read` gives them. Negative ones are ignored."""
    is_single = not isinstance(mask, Image.Image) and _array(mask).ndim == 0
    values = channels_last(_array(mask).reshape(1, 1) if is_single else mask, "mask")
    if values.dtype.kind == "f" and (fractions := values[values % 1 != 0]).size:
        raise InputError(
            f"the mask holds {fractions[0]:g}, which is no class index. ToTensor divides by 255, "
            "and resizing blends classes unless it takes the nearest pixel"
        )
    if is_single:
        if values.item() < 0:
            raise InputError(f"the class index is {values.item()}")
        return "classification", values[..., 0].astype(np.int32)
    if isinstance(mask, Image.Image) and values.shape[2] > 1:
        return "segmentation", np.asarray(mask.convert("RGB"))
    if values.shape[2] > 1:
        if not np.isin(values[values > 1], UNLABELLED).all():
            raise InputError("a mask of several planes has 0 or 1 for each class, or 255 to ignore")
        planes = np.where(values < 0, np.uint8(UNLABELLED), values.astype(np.uint8))
        return "multilabel", np.ascontiguousarray(planes)
    values = values[..., 0]
    if values.min() >= 0 and values.max() <= 255:
        return "segmentation", np.ascontiguousarray(values, np.uint8)
    return "segmentation", np.where(values < 0, NO_DATA, values.astype(np.int32))


def _statistics(normalized: Any) -> np.ndarray:
    """The mean and deviation, (2, 1 or bands)."""
    try:
        mean, std = (np.ravel(np.asarray(_array(each), float)) for each in normalized)
        statistics = np.stack(np.broadcast_arrays(mean, std))
        if np.isfinite(statistics).all() and (std > 0).all():
            return statistics
    except (TypeError, ValueError):
        pass
    raise InputError(f"normalized is (mean, std), or False for raw values; got {normalized!r:.80}")
