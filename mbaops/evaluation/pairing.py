"""Pairing a model with the data that it is scored on."""

from dataclasses import replace
from typing import Any

import numpy as np

from mbaops.data.dataset import Dataset, Source, layout_of, open_for_scoring
from mbaops.data.options import DataOptions
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig


def open_split(
    config: ModelConfig, data: Source, split: str, options: DataOptions, progress: bool
) -> Dataset:
    """One checked split. A lone output is scored on masks of two classes as their second."""
    is_lone = (config.task, config.num_outputs) == ("multilabel", 1) and not config.data_record
    if is_lone and layout_of(data, options, config.task).task == "segmentation":
        (name,) = config.class_names
        names = () if name.isdigit() else ("background", name)
        config = replace(config, task="segmentation", num_outputs=2, class_names=names, palette=())
    dataset = open_for_scoring(data, split, config, options, progress=progress)
    dataset.require_usable()
    (split,) = dataset.splits
    if not dataset.class_counts(split).any():
        raise InputError(f"nothing in the {split} split of {dataset.layout.root} is labelled")
    return dataset


def for_dataset(predictor: Any, dataset: Dataset) -> Any:
    """`predictor`, with results in the form of the labels of a set from `open_split`."""
    return predictor if predictor.config.task == dataset.task else _TwoClasses(predictor)


class _TwoClasses:
    def __init__(self, predictor: Any) -> None:
        self._predictor, self.device = predictor, predictor.device

    def predict_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return self._predictor.predict_pixels(pixels)[0].view(np.uint8)
