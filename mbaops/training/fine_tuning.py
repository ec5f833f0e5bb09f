"""Carrying a trained model's weights over to a model for the classes of another data set."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.data.dataset import Dataset
from mbaops.data.matching import class_positions, is_numbered
from mbaops.data.scheme import LabelScheme
from mbaops.models import ModelConfig, Network
from mbaops.training.config import TrainConfig

_NAMES_SHOWN = 20


@dataclass(frozen=True)
class ClassMatch:
    """`outputs` has the source model's output for each new one, or None for a class that it lacks.

    `is_related` says that the two sets of classes are more alike than by a background or by chance.
    """

    outputs: list[int | None]
    is_related: bool
    note: str


def match_classes(scheme: LabelScheme, source: ModelConfig) -> ClassMatch:
    """As evaluation matches them. Equally many that share no name match by position."""
    names, known = scheme.names, source.num_classes
    outputs = class_positions(source, scheme)
    new = [name for name, output in zip(names, outputs, strict=True) if output is None]
    by_position = is_numbered(names) or is_numbered(source.class_names)
    is_related = len(names) == known if by_position else len(names) - len(new) > (known > 1)
    if len(new) == len(names) == known:
        outputs, new, by_position = [*range(known)], [], True
    note = f"fine-tuning keeps {len(names) - len(new)} of the model's {known} classes"
    note += f", matched by {'position' if by_position else 'name'}"
    return ClassMatch(outputs, is_related, note + f"; new classes: {_listed(new)}" * bool(new))


def gentler_defaults(config: TrainConfig, dataset: Dataset, source: ModelConfig) -> dict[str, Any]:
    """The defaults for a model that knows most of its task already.

    The statistics of a few small crops are not those that its BatchNorm layers were trained with.
    """
    match = match_classes(dataset.scheme, source)
    is_same_network = source.options | config.model_options == source.options
    is_same_network &= source.in_channels == dataset.preprocessing.in_channels
    if not (match.is_related and is_same_network):
        return {}
    return {"freeze_batchnorm": True, "lr": 3e-4 if None in match.outputs else 1e-4}


def carry_over(source: Network, model: Network, outputs: Sequence[int | None]) -> str | None:
    """Copies every layer that fits, and returns a message that names the others, if any."""
    given, own = source.state_dict(), model.state_dict()
    name, layer = source.output_layer() or (None, None)
    # A transposed convolution has its outputs in the second dimension.
    is_transposed = isinstance(layer, nn.ConvTranspose2d)
    for key in [key for key in given if _layer(key) == name]:
        tensor = given.pop(key)
        if any(output is not None for output in outputs):
            given[key] = _select(tensor, int(is_transposed and tensor.dim() > 1), outputs)
    fresh = {_layer(k) for k, t in own.items() if k not in given or given[k].shape != t.shape}
    model.load_state_dict({key: own[key] if _layer(key) in fresh else given[key] for key in own})

    ours, theirs = ([*dict.fromkeys(map(_layer, weights))] for weights in (own, given))
    parts = [
        f"{len(misfits)} of {len(layers)} {outcome}: {_listed(_outermost(layers, misfits))}"
        for layers, misfits, outcome in [
            (ours, fresh, "layers start from random weights"),
            (theirs, set(theirs) - set(ours), "trained layers are left out"),
        ]
        if misfits
    ]
    return "in fine-tuning, " + "; ".join(parts) if parts else None


def _select(tensor: Tensor, dim: int, outputs: Sequence[int | None]) -> Tensor:
    """A new class starts as the mean of the old ones, so that it takes no pixel from the best."""
    mean = tensor.mean(dim)
    return torch.stack([mean if i is None else tensor.select(dim, i) for i in outputs], dim)


def _outermost(layers: Sequence[str], chosen: Collection[str]) -> list[str]:
    """The `chosen` layers in order, with a module's name in place of all of its layers."""

    def ancestry(layer: str) -> list[str]:
        return [layer.rsplit(".", depth)[0] for depth in range(layer.count("."), -1, -1)]

    mixed = {name for layer in layers if layer not in chosen for name in ancestry(layer)}
    names = (
        next((name for name in ancestry(layer) if name not in mixed), layer)
        for layer in layers
        if layer in chosen
    )
    return [*dict.fromkeys(names)]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
