"""From a network's logits to masks and probabilities; `Predictor` and the export share this."""

import math

import numpy as np
import torch
from torch import Tensor

from mbaops.errors import InputError
from mbaops.models import ModelConfig, Network
from mbaops.ops.resize import resize


def aligns_corners(network: Network) -> bool:
    """The `align_corners` with which `mask_logits` are resized to the image."""
    return network.align_corners and network.config.preprocessing.size is None


def mask_logits(network: Network, x: Tensor) -> Tensor:
    """The coarsest logits from which one resizing gives those of the image."""
    # The corners that a network aligns are those of its input, which a working size moves.
    return (
        network(x) if network.align_corners and not aligns_corners(network) else network.logits(x)
    )


def threshold_logit(threshold: float | None, config: ModelConfig) -> float:
    """The logit whose probability is `threshold`. Models that have no use for one refuse it."""
    if threshold is None:
        return 0.0
    is_binary = config.task == "segmentation" and config.num_classes == 2
    if not (is_binary or config.task == "multilabel"):
        raise InputError(
            "a threshold is for the masks of binary and multi-label models; this model picks the "
            f"likeliest of {config.num_classes} classes"
            + " for the whole image"
            * (config.task == "classification")
        )
    if not 0 < threshold < 1:
        raise InputError(f"the threshold must lie between 0 and 1, got {threshold}")
    return math.log(threshold / (1 - threshold))


def with_threshold(logits: Tensor, cutoff: float) -> Tensor:
    """A binary model's logits (N, K, H, W), in which class 1 must lead by `cutoff` to win."""
    if cutoff == 0:
        return logits
    return torch.cat([logits[:, :1] + cutoff, logits[:, 1:]], 1)


def id_type(config: ModelConfig) -> np.dtype:
    return np.min_scalar_type(max(config.num_outputs - 1, config.void_id or 0))


def no_data_id(config: ModelConfig) -> int | None:
    """What a mask holds where the image has no data, or None if every id is an output."""
    largest = int(np.iinfo(id_type(config)).max)
    return config.void_id or (largest if largest >= config.num_outputs else None)


def resized(logits: Tensor, size: tuple[int, ...], align_corners: bool) -> Tensor:
    return logits if logits.shape[2:] == size else resize(logits, size, align_corners)


def store_probabilities(out: Tensor, logits: Tensor, align_corners: bool, exclusive: bool) -> None:
    """Fills `out` (N, classes, H, W), with no more than one class's plane beside it."""
    for index in range(out.shape[1]):
        out[:, index] = resized(logits[:, index, None], out.shape[2:], align_corners)[:, 0]
    if exclusive:
        out.sub_(out.amax(1, keepdim=True)).exp_()
        out.div_(out.sum(1, keepdim=True))
    else:
        out.sigmoid_()
