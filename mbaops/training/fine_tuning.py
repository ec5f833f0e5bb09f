"""Carrying a trained model's weights over to a model for the classes of another data set."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mbaops.data.dataset import Dataset
from mbaops.data.matching import class_positions, is_numbered
from mbaops.data.scheme import LabelScheme
from mbaops.models import Adapter, ModelConfig, Network
from mbaops.models.network import layers_of_width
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
    """Copies every layer that fits, and returns a message that names the others, if any.

    The two may be one module. Nothing says which layers make the outputs of a user's own network,
    so each choice is tried on an image.
    """
    given, own = source.state_dict(), model.state_dict()
    last = dict(filter(None, [source.output_layer()]))
    kept = {new: old for new, old in enumerate(outputs) if old is not None}
    is_unchanged = outputs == [*range(source.config.num_outputs)]
    can_try = source.config.is_custom and source.config.in_channels == model.config.in_channels
    if is_unchanged or not (kept and can_try):
        return _copy(given, own, model, last, outputs)

    given, own = deepcopy(given), deepcopy(own)
    expected = _trial(source)[:, [*kept.values()]]
    module = source.module if isinstance(source, Adapter) else source
    for heads in (last, dict(layers_of_width(module, source.config.num_outputs))):
        misfits = _copy(given, own, model, heads, outputs)
        if torch.allclose(_trial(model)[:, [*kept]], expected, 1e-2, 1e-2 * float(expected.std())):
            return misfits
    return _copy(given, own, model, last, outputs) or (
        "in fine-tuning, the model's outputs could not be put in the order of the data's classes, "
        "so it learns them anew; a --class-file in the model's order avoids that"
    )


def _trial(model: Network) -> Tensor:
    """The logits for a fixed image of noise."""
    shape = (1, model.config.in_channels, *(model.config.preprocessing.size or (128, 128)))
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model.eval()(image.to(next(model.parameters()))).cpu()


def _copy(
    weights: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    model: Network,
    heads: Mapping[str, nn.Module],
    outputs: Sequence[int | None],
) -> str | None:
    """Loads `weights` where they fit and `own` elsewhere. The `heads` keep only `outputs`."""
    given = dict(weights)
    for key in [key for key in given if _layer(key) in heads]:
        tensor = given.pop(key)
        # A transposed convolution has its outputs in the second dimension, unless it is depthwise.
        head = heads[_layer(key)]
        is_transposed = isinstance(head, nn.ConvTranspose2d) and head.groups == 1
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
