"""Feature extractors from timm, at a chosen output stride."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mbaops import extras
from mbaops.errors import InputError
from mbaops.models.weight_files import read_checkpoint
from mbaops.nn._fused.networks import run_trunk
from mbaops.patching import patch

_LARGEST_STRIDE = 16
_SUITABLE = "Families that work include resnet, resnext, regnet, efficientnet and mobilenetv3."


def create_backbone(
    name: str, strides: Sequence[int], pretrained: bool | str | Path = False, in_channels: int = 3
) -> tuple[nn.Module, list[int]]:
    """Builds a timm trunk whose forward gives one feature map for each of `strides`.

    The last stride is the output stride: deeper stages are dilated instead of strided.
    `pretrained` is True to download the weights, or the path of a local weights file.
    Returns the trunk and the widths of its maps.
    """
    extras.require("train", "timm")
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise InputError(
            f"unknown backbone {name!r}: give a timm model name, such as resnet50. {_SUITABLE}"
        )
    options: dict[str, Any] = {"features_only": True, "output_stride": strides[-1]}
    try:
        with torch.device("meta"):
            outline: Any = timm.create_model(name, **options)
        reductions = outline.feature_info.reduction()
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"backbone {name!r} cannot be built at output stride {strides[-1]} "
            f"({str(error) or 'it has no dilated form'}). {_SUITABLE}"
        ) from error
    deepest = {reduction: index for index, reduction in enumerate(reductions)}
    if reductions[-1] != strides[-1] or not set(strides) <= set(deepest):
        raise InputError(
            f"backbone {name!r} gives features at strides {reductions}, but they must include "
            f"{list(strides)} and end at {strides[-1]}. {_SUITABLE}"
        )
    options["out_indices"] = tuple(deepest[stride] for stride in strides)

    create = partial(timm.create_model, name, in_chans=in_channels, **options)
    trunk: Any = (
        create_pretrained(name, pretrained, partial(create, pretrained=True))
        if pretrained
        else create()
    )
    patch(trunk)
    return trunk, trunk.feature_info.channels()


def trunk_features(trunk: Any, x: Tensor) -> list[Tensor]:
    """Calls a trunk from `create_backbone` on images of any size, in any mode.

    A lone small image shrinks to one value per channel, which has no variance. The norms then use
    their running statistics, even in training.
    """
    is_lone = trunk.training and x.shape[0] == 1 and max(x.shape[2:]) <= _LARGEST_STRIDE
    if not is_lone:
        return run_trunk(trunk, x)
    with running_statistics([trunk]):
        return run_trunk(trunk, x)


@contextmanager
def running_statistics(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Meanwhile the BatchNorm layers inside `parts` act as in evaluation."""
    layers = (layer for part in parts for layer in part.modules())
    norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d) and layer.training]
    try:
        for norm in norms:
            norm.training = False
        yield
    finally:
        for norm in norms:
            norm.training = True


def create_pretrained(
    name: str,
    source: bool | str | Path,
    create: Callable[..., nn.Module],
    trunk_of: Callable[[Any], Any] = lambda model: model,
) -> nn.Module:
    """Calls `create`, which passes its keywords on to timm and has timm load weights.

    They are downloaded if `source` is True. Otherwise it is a file, which must fit the trunk.
    """
    options = {}
    if source is not True:
        overlay = {"state_dict": read_pretrained(source), "custom_load": False}
        options["pretrained_cfg_overlay"] = overlay
    try:
        with _recorded_loads() as loads:
            model = create(**options)
    except Exception as error:
        # timm passes on whatever the hub, the network or a file reader raised.
        raise pretrained_failure(name, source, error) from error
    trunk_of(model).pretrained_cfg.pop("state_dict", None)
    if source is not True and (misfit := _misfit(trunk_of(model), *loads[-1])):
        raise pretrained_failure(name, source, misfit)
    return model


def read_pretrained(path: Any) -> dict[str, Tensor]:
    if not Path(path).expanduser().is_file():
        raise InputError(f"pretrained_backbone: no such file: {path}")
    return read_checkpoint(str(path))


def pretrained_failure(name: str, source: bool | str | Path, cause: Exception | str) -> InputError:
    if isinstance(cause, Exception):
        cause = f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
    if source is True:
        return InputError(
            f"could not download pretrained weights for backbone {name!r}. Check the network, or "
            "set --pretrained (pretrained_backbone in create_model) to a local weights file, "
            f"or to false to start from scratch. Cause: {cause}"
        )
    return InputError(
        f"{source} does not hold weights for backbone {name!r}. Give a checkpoint of that model, "
        f"or name the backbone that the file is for. Cause: {cause}"
    )


@contextmanager
def _recorded_loads() -> Iterator[list[tuple[nn.Module, Any]]]:
    """The modules that are built and loaded meanwhile, each with the keys that did not match.

    timm renames a file's keys, loads them with `strict=False` and drops the outcome. The last
    entry is for the whole network.
    """
    loads: list[tuple[nn.Module, Any]] = []
    handles = {}

    def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
        if parent not in handles:
            handles[parent] = parent.register_load_state_dict_post_hook(
                lambda module, keys: loads.append((module, keys))
            )

    try:
        with nn.modules.module.register_module_module_registration_hook(watch):
            yield loads
    finally:
        for handle in handles.values():
            handle.remove()


def _misfit(trunk: nn.Module, network: nn.Module, keys: Any) -> str | None:
    """How a file differs from the part of timm's `network` that is the trunk. A head may differ."""
    kept = set(trunk.state_dict(keep_vars=True).values())
    needed = [key for key, tensor in network.state_dict(keep_vars=True).items() if tensor in kept]
    missing = [key for key in keys.missing_keys if key in needed and "num_batches" not in key]
    if missing:
        return f"it lacks {len(missing)} of the {len(needed)} tensors, such as {missing[0]}"
    # A deeper network of the same family has every tensor, and more blocks in its stages.
    stages = {key.partition(".")[0] for key in needed}
    surplus = [
        key
        for key in keys.unexpected_keys
        if key.partition(".")[0] in stages and key.endswith(".weight")
    ]
    return f"it has layers that the backbone lacks, such as {surplus[0]}" if surplus else None
