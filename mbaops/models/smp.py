"""The architectures of segmentation_models.pytorch (smp), under names such as "smp:Unet"."""

import inspect
import json
import math
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_type_hints

import torch
from torch import Tensor, nn

from mbaops import _compat, extras
from mbaops.errors import InputError, choices, is_out_of_memory
from mbaops.fusion.eligibility import stock_type
from mbaops.models.backbone import (
    create_pretrained,
    pretrained_failure,
    read_pretrained,
    running_statistics,
)
from mbaops.models.config import CUSTOM, ModelConfig, Preprocessing, default_ignore_index, matches
from mbaops.models.integrity import first_change
from mbaops.models.network import Adapter
from mbaops.nn._fused.networks import run_trunk
from mbaops.patching import patch

PREFIX = "smp:"
_PACKAGE = "segmentation_models_pytorch"
_TIMM = "tu-"
# smp's arguments that are not options: `create_model` sets them, or they would not leave logits.
_NOT_OPTIONS = (
    "encoder_name",
    "encoder_weights",
    "in_channels",
    "classes",
    "activation",
    "aux_params",
)
# smp hands any other keyword to timm, where some name files and repositories. These do not.
_TIMM_OPTIONS: dict[str, Any] = {
    "img_size": int | Sequence[int] | None,
    "dynamic_img_size": bool | None,
    "drop_path_rate": float | None,
}
# smp keeps its encoders' statistics on the Hub. These families differ from ImageNet's, and are
# known to timm under the same names.
_OWN_STATISTICS = {
    "dpn": "dpn68",
    "inceptionresnetv2": "inception_resnet_v2",
    "inceptionv4": "inception_v4",
    "xception": "legacy_xception",
}


class SmpAdapter(Adapter):
    """Runs the smp model `module` up to its head's upsampling, in the faster memory format."""

    def __init__(self, module: Any, config: ModelConfig) -> None:
        super().__init__(module, config)
        self.align_corners = True
        # PAN's attention halves the deepest map three times.
        self.smallest_side = module.encoder.output_stride * (
            8 if type(module).__name__ == "PAN" else 1
        )

    def run(self, x: Tensor) -> Tensor:
        model: Any = self.module
        # One image that is pooled to one pixel has no variance.
        with running_statistics(_pooled_parts(model) if model.training and len(x) == 1 else []):
            features = run_trunk(model.encoder, x)
            if type(model).__name__ == "DPT":
                return model.segmentation_head.head(model.decoder(*features))
            return model.segmentation_head[0](model.decoder(features))

    def output_layer(self) -> tuple[str, nn.Module] | None:
        return _output_layer(self.module)


def is_plain_smp(module: Any) -> bool:
    """Whether `module` is of one of smp's own classes, with smp's own head and no hooks."""
    library = sys.modules.get(_PACKAGE)
    if library is None or type(module) not in library.MODEL_ARCHITECTURES_MAPPING.values():
        return False
    head = module.segmentation_head
    is_changed = any("forward" in vars(part) or _compat.is_hooked(part) for part in (module, head))
    return stock_type(head).__module__.startswith(_PACKAGE) and not is_changed


def architectures() -> dict[str, Any]:
    """smp's classes by our names for them."""
    classes = _library().MODEL_ARCHITECTURES_MAPPING.values()
    return {PREFIX + cls.__name__: cls for cls in classes}


def canonical(name: str) -> str:
    """An architecture's name, which smp lets be written in any case."""
    known = {known.lower(): known for known in architectures()}
    if name.lower() not in known:
        raise InputError(f"there is no model {name!r}{choices(name, known.values())}")
    return known[name.lower()]


def options_of(name: str) -> dict[str, tuple[Any, Any]]:
    """The default and the type of each option."""
    constructor = architectures()[name].__init__
    _, *parameters = inspect.signature(constructor).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    types = get_type_hints(constructor)
    return {
        "backbone": (defaults["encoder_name"], str),
        **{key: (value, types[key]) for key, value in defaults.items() if key not in _NOT_OPTIONS},
        **{key: (None, annotation) for key, annotation in _TIMM_OPTIONS.items()},
    }


def create(config: ModelConfig, pretrained: bool | str) -> SmpAdapter:
    """A patched model, whose config is completed by what its encoder needs."""
    # Some of smp's decoders fall back to NCHW maps unless their weights ask for NHWC.
    module = _build(config, pretrained).to(memory_format=torch.channels_last)
    patch(module)
    config = _completed(config, module)
    if pretrained is True and not module.config["encoder_name"].startswith(_TIMM):
        published = _published_preprocessing(module.config)
        config = replace(config, preprocessing=published.with_channels(config.in_channels))
    return SmpAdapter(module, config)


def describe(module: Any, name: str) -> ModelConfig:
    """The config of a model that the user built with smp. It is custom if we cannot rebuild it."""
    given, architecture = module.config, PREFIX + type(module).__name__
    outputs = _output_layer(module)[1].out_channels
    is_multilabel = outputs == 1 or given.get("activation") == "sigmoid"
    task: Any = "multilabel" if is_multilabel else "segmentation"
    config = ModelConfig(
        CUSTOM + name,
        outputs,
        task=task,
        preprocessing=Preprocessing().with_channels(given["in_channels"]),
        ignore_index=default_ignore_index(task, outputs),
    )
    config = _completed(config, module)
    with suppress(InputError):
        ours = replace(config, architecture=architecture, options=options_in(architecture, given))
        if first_change(module, lambda: _build(ours, False)) is None:
            return ours
    return config


def options_in(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Our options for the arguments that one of smp's classes was given."""
    known = options_of(name)
    given = {"backbone" if key == "encoder_name" else key: arguments[key] for key in arguments}
    given = {key: value for key, value in given.items() if key not in _NOT_OPTIONS}
    for key, value in given.items():
        if key not in known or not matches(value, known[key][1]):
            raise InputError(f"mbaops does not pass {key}={value!r:.80} to {name}")
    return json.loads(json.dumps({key: default for key, (default, _) in known.items()} | given))


def _output_layer(model: Any) -> tuple[str, nn.Conv2d]:
    layers = model.segmentation_head.named_modules(prefix="segmentation_head")
    return [(name, layer) for name, layer in layers if isinstance(layer, nn.Conv2d)][-1]


def _pooled_parts(model: nn.Module) -> list[nn.Module]:
    """The sequences that begin by pooling a map to one pixel."""
    firsts = (
        (part, part[0]) for part in model.modules() if isinstance(part, nn.Sequential) and part
    )
    return [part for part, first in firsts if getattr(first, "output_size", None) in (1, (1, 1))]


def _library() -> Any:
    extras.require("smp", _PACKAGE)
    import segmentation_models_pytorch

    return segmentation_models_pytorch


def _build(config: ModelConfig, pretrained: bool | str) -> Any:
    name, options = config.architecture, config.options
    arguments = {k: v for k, v in options.items() if v is not None or k not in _TIMM_OPTIONS}
    backbone = arguments.pop("backbone", options_of(name)["backbone"][0])
    encoder = _encoder_name(backbone, needs_timm=name == PREFIX + "DPT")
    if name == PREFIX + "DPT" and re.match(r"tu-(vit|deit)", encoder):
        arguments.setdefault("dynamic_img_size", True)

    def build(in_channels: int = config.in_channels, weights: Any = None, **more: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return architectures()[name](
                encoder_name=encoder,
                encoder_weights=weights,
                in_channels=in_channels,
                classes=config.num_outputs,
                **arguments | more,
            )

    try:
        module = build(3 if pretrained and not encoder.startswith(_TIMM) else config.in_channels)
    except Exception as error:  # smp and timm share no error type.
        if is_out_of_memory(error):
            raise
        raise InputError(f"cannot build {name} on {backbone!r}: {error}") from error
    if pretrained and encoder.startswith(_TIMM):
        return create_pretrained(
            backbone,
            pretrained,
            lambda **more: build(weights=True, **more),
            lambda model: model.encoder.model,
        )
    if pretrained:
        _load_encoder(module, encoder, pretrained)
        module.encoder.set_in_channels(config.in_channels, pretrained=True)
        module.config["in_channels"] = config.in_channels
    return module


def _encoder_name(backbone: str, needs_timm: bool) -> str:
    """smp's name for one of its own encoders or of timm's. No name points timm at a repository."""
    import timm

    encoders = _library().encoders
    if backbone in encoders.encoders and not needs_timm:
        return backbone
    if re.fullmatch(r"[\w.-]+", bare := backbone.removeprefix("timm/").removeprefix(_TIMM)):
        if encoders.is_equivalent_to_timm_universal(backbone):
            bare = backbone.removeprefix("timm-").replace("mobilenetv3", "tf_mobilenetv3")
        if timm.is_model(bare):
            return _TIMM + bare
    raise InputError(
        f"unknown backbone {backbone!r}: give one of smp's encoders, such as resnet34, "
        "mobilenet_v2 or mit_b0, or a timm model, such as tu-convnext_tiny"
    )


def _weights_tag(encoder: str) -> str:
    tags = _library().encoders.encoders[encoder]["pretrained_settings"]
    return "imagenet" if "imagenet" in tags else next(iter(tags))


def _load_encoder(module: Any, encoder: str, source: bool | str) -> None:
    weights = None if source is True else read_pretrained(source)
    try:
        if weights is None:
            trained = _library().encoders.get_encoder(encoder, weights=_weights_tag(encoder))
            weights = trained.state_dict()
        # Each encoder drops its own classifier's weights, and needs all the others.
        module.encoder.load_state_dict(weights)
    except Exception as error:  # The types depend on the HTTP library of the hub's version.
        raise pretrained_failure(encoder, source, error) from error


def _published_preprocessing(arguments: dict[str, Any]) -> Preprocessing:
    """The download of the encoder's weights has brought this too."""
    encoder = arguments["encoder_name"]
    found = _library().encoders.get_preprocessing_params(encoder, _weights_tag(encoder))
    mean, std = (tuple(v / found["input_range"][1] for v in found[key]) for key in ("mean", "std"))
    return Preprocessing(mean, std, found["input_space"].lower())


def _completed(config: ModelConfig, module: Any) -> ModelConfig:
    """Adds the encoder's mean and deviation, and the input sizes that the model takes."""
    import timm

    arguments, encoder = module.config, module.encoder
    trained_with = getattr(getattr(encoder, "model", None), "pretrained_cfg", {})
    for family, known_as in _OWN_STATISTICS.items():
        if arguments["encoder_name"].startswith(family):
            trained_with = vars(timm.get_pretrained_cfg(known_as))
    fixed_size = None
    if trained_with.get("fixed_input_size") and not arguments.get("dynamic_img_size"):
        size = arguments.get("img_size") or trained_with["input_size"][1:]
        fixed_size = (size, size) if isinstance(size, int) else tuple(size)
    statistics = {key: trained_with[key] for key in ("mean", "std") if key in trained_with}
    preprocessing = Preprocessing(**statistics, size=fixed_size).with_channels(config.in_channels)

    multiple = encoder.output_stride if module.requires_divisible_input_shape else 1
    if type(module).__name__ == "DPT":  # Its decoder goes down to a stride of 32.
        multiple = math.lcm(multiple, 32)
    return replace(
        config, preprocessing=preprocessing, size_multiple=multiple, fixed_size=fixed_size
    )
