"""Everything about a model except its weights: the content of a folder's config.json."""

import math
import re
import types
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from torch import nn

from mbaops.errors import InputError

FORMAT_VERSION = 2
MAX_OUTPUTS = 65_535
MAX_CHANNELS = 4096
#: Starts the architecture of a model that only the user's own code can build.
CUSTOM = "custom/"
# Every config.json has these keys. The others came with format 2, and are written only when set.
_FORMAT_1_KEYS = {
    *("architecture", "num_outputs", "options", "task", "class_names", "palette"),
    *("preprocessing", "ignore_index", "metadata", "mean", "std", "channel_order", "size"),
}
#: The options that came with format 2. They too are recorded only when set.
FORMAT_2_OPTIONS = {"decoder_width"}
# Where a module keeps its config. The second is for modules that have a `config` of their own.
_ATTRIBUTES = ("config", "mbaops_config")

Task = Literal["segmentation", "multilabel", "classification"]
Color = tuple[int, int, int]


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the model's input.

    The image is scaled to [0, 1], resized to `size` (height, width) if there is one, put in
    `channel_order`, and normalised by `mean` and `std`, which have one entry for each band, in
    that same order.
    `value_range` holds the stored values that are black and white in images of more than 8 bits,
    as one pair or a pair for each band. Without it, white is 65535, or 1 in floating point.
    An image may have up to `max_bands`, of which the first are used. An RGB model without that
    limit takes the first three bands of any image, and does not treat missing pixels apart.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    channel_order: Literal["rgb", "bgr"] = "rgb"
    size: tuple[int, int] | None = None
    value_range: tuple[float, float] | tuple[tuple[float, float], ...] | None = None
    max_bands: int | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        if not 1 <= len(self.mean) == len(self.std) <= MAX_CHANNELS:
            raise InputError(
                f"mean and std need one entry a band, got {len(self.mean)} and {len(self.std)}"
            )
        if self.channel_order == "bgr" and len(self.mean) != 3:
            raise InputError(f"channel_order bgr needs 3 bands, got {len(self.mean)}")
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise InputError(f"mean must be finite and std positive, got {self.mean}, {self.std}")
        if self.size is not None and min(self.size) < 1:
            raise InputError(f"size must be positive, got {self.size}")
        ranges: Any = ((0, 1),) if self.value_range is None else self.value_range
        ranges = ranges if matches(ranges, tuple[tuple[float, float], ...]) else (ranges,)
        if len(ranges) not in (1, self.in_channels):
            raise InputError(f"value_range has {len(ranges)} pairs for {self.in_channels} bands")
        if not all(0 < high - low < math.inf for low, high in ranges):
            raise InputError(f"value_range must be finite and rising, got {self.value_range}")
        if self.max_bands is not None and self.max_bands < self.in_channels:
            raise InputError(f"max_bands must be at least {self.in_channels}, got {self.max_bands}")

    @property
    def in_channels(self) -> int:
        return len(self.mean)

    def with_channels(self, count: int) -> "Preprocessing":
        """For `count` bands, as a pretrained first layer is adapted to them.

        One band gets the average of the statistics, and several get them in turn.
        """
        if not (matches(count, int) and 1 <= count <= MAX_CHANNELS):
            raise InputError(f"in_channels must be from 1 to {MAX_CHANNELS}, got {count!r}")
        if count == len(self.mean):
            return self

        def spread(values: tuple[float, ...]) -> tuple[float, ...]:
            return (
                (round(sum(values) / len(values), 6),) if count == 1 else (values * count)[:count]
            )

        return replace(self, mean=spread(self.mean), std=spread(self.std), channel_order="rgb")


@dataclass(frozen=True)
class ModelConfig:
    """What a model is and what its outputs mean. A model carries its own as `model.config`.

    There may be more outputs than `class_names`. The surplus ones mean "void": evaluation counts
    them as misses and prediction writes `ignore_index` for them. Without names the classes are
    numbered, and without a palette they get PASCAL VOC's colours. `metadata` holds any other JSON
    values, such as the way that training mapped mask values to classes.

    A network from elsewhere may take only sides that divide by `size_multiple`, or only the one
    `fixed_size` (height, width). Its inputs are then padded or resized for it.
    """

    architecture: str
    num_outputs: int
    options: dict[str, Any] = field(default_factory=dict)
    task: Task = "segmentation"
    class_names: tuple[str, ...] = ()
    palette: tuple[Color, ...] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    ignore_index: int | None = 255
    metadata: dict[str, Any] = field(default_factory=dict)
    size_multiple: int = 1
    fixed_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        if not 1 <= self.num_outputs <= MAX_OUTPUTS:
            raise InputError(f"a model has 1 to {MAX_OUTPUTS} classes, got {self.num_outputs}")
        if min(self.size_multiple, *(self.fixed_size or (1,))) < 1:
            raise InputError("size_multiple and fixed_size must be positive")
        if not self.class_names:
            object.__setattr__(self, "class_names", tuple(map(str, range(self.num_outputs))))
        if not self.palette:
            object.__setattr__(self, "palette", default_palette(self.num_classes))
        if self.num_classes > self.num_outputs:
            raise InputError(f"{self.num_classes} class names for {self.num_outputs} outputs")
        if len(self.palette) != self.num_classes:
            raise InputError(f"{len(self.palette)} palette colours for {self.num_classes} classes")
        if not all(0 <= level <= 255 for color in self.palette for level in color):
            raise InputError("palette colours must lie between 0 and 255")

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def in_channels(self) -> int:
        return len(self.preprocessing.mean)

    @property
    def is_custom(self) -> bool:
        """Whether only the user's own code can build the model."""
        return self.architecture.startswith(CUSTOM)

    @property
    def void_id(self) -> int | None:
        """What masks hold for a void output, or None if they hold the output's own index."""
        has_void = self.num_outputs > self.num_classes
        if has_void and self.num_classes <= (self.ignore_index or 0) <= MAX_OUTPUTS:
            return self.ignore_index
        return None

    @property
    def data_record(self) -> dict[str, Any]:
        """How training read its data. Empty if `metadata["data"]` is absent or the user's own."""
        record = self.metadata.get("data")
        codes = record.get("codes") if isinstance(record, dict) else None
        is_ours = isinstance(codes, dict) and all(
            matches(index, int) and re.fullmatch(r"-?\d+|#[0-9a-fA-F]+", str(code))
            for code, index in codes.items()
        )
        return self.metadata["data"] if is_ours else {}

    def to_json(self) -> dict[str, Any]:
        """In the earliest format that describes the model, so that earlier releases can open it."""
        content = _stored_fields(self) | {"preprocessing": _stored_fields(self.preprocessing)}
        # Format 1 has no such key, so a model that was trained on RGB keeps it in its record.
        if self.preprocessing.max_bands == self.data_record.get("max_bands") == 3:
            del content["preprocessing"]["max_bands"]
        is_format_1 = (
            {*content, *content["preprocessing"]} == _FORMAT_1_KEYS
            and self.in_channels == 3
            and not (self.is_custom or ":" in self.architecture)
            and FORMAT_2_OPTIONS.isdisjoint(self.options)
        )
        return {"format_version": 1 if is_format_1 else FORMAT_VERSION, **content}

    @classmethod
    def from_json(cls, content: Any) -> "ModelConfig":
        version = content.get("format_version") if isinstance(content, dict) else None
        if version is None and isinstance(content, dict) and "_model_class" in content:
            raise InputError("smp wrote it; `mbaops import smp` makes a model folder from that one")
        if type(version) is not int or version < 1:
            raise InputError("it has no valid format_version, so mbaops did not write it")
        if version > FORMAT_VERSION:
            raise InputError(
                f"it has format {version}, and this mbaops reads up to format {FORMAT_VERSION}; "
                "upgrade mbaops"
            )
        values = {key: value for key, value in content.items() if key != "format_version"}
        _check_keys(cls, values)
        _check_keys(Preprocessing, values["preprocessing"])
        config = cls(**{**values, "preprocessing": Preprocessing(**values["preprocessing"])})
        if (
            config.preprocessing.max_bands is None
            and config.data_record.get("max_bands") == 3 == config.in_channels
        ):
            return replace(config, preprocessing=replace(config.preprocessing, max_bands=3))
        return config


def attached_config(model: nn.Module) -> ModelConfig | None:
    """The config that `model` carries, if any."""
    found = (getattr(model, name, None) for name in _ATTRIBUTES)
    return next((config for config in found if isinstance(config, ModelConfig)), None)


def config_of(model: nn.Module) -> ModelConfig:
    """The config that `create_model`, `load`, `train` or `as_network` gave to `model`."""
    config = attached_config(model)
    if config is None:
        raise InputError(
            f"this {type(model).__name__} has no mbaops config; "
            "mbaops.models.as_network(model) finds one for it"
        )
    return config


def set_config(model: nn.Module, config: ModelConfig) -> None:
    """Attaches `config` as `model.config`, or as `model.mbaops_config` if that name is taken."""
    usual, other = _ATTRIBUTES
    is_free = isinstance(getattr(model, usual, config), ModelConfig)
    setattr(model, usual if is_free else other, config)


def default_ignore_index(task: Task, num_outputs: int) -> int | None:
    """255, unless that is a class or the model has no masks."""
    return 255 if num_outputs <= 255 and task != "classification" else None


def default_palette(count: int) -> tuple[Color, ...]:
    """PASCAL VOC's colours: an index's bits are dealt to red, green and blue from the top down."""

    def level(index: int, channel: int) -> int:
        return sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8))

    return tuple((level(index, 0), level(index, 1), level(index, 2)) for index in range(count))


def matches(value: Any, annotation: Any) -> bool:
    """Whether a JSON-like value has the annotated type. Lists and tuples stand for each other."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in arguments
    if origin in (Union, types.UnionType):
        return any(matches(value, choice) for choice in arguments)
    if origin in (tuple, list, Sequence, Iterable):
        if not isinstance(value, tuple | list):
            return False
        if origin is tuple and arguments[-1] is not ...:
            return len(value) == len(arguments) and all(map(matches, value, arguments))
        return all(matches(item, arguments[0]) for item in value)
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    return annotation is Any or isinstance(value, origin or annotation)


def describe(annotation: Any) -> str:
    """An annotation in the form that error messages use."""
    if get_origin(annotation) is Literal:
        return "one of " + ", ".join(map(repr, get_args(annotation)))
    if get_origin(annotation) is None:
        return annotation.__name__
    return str(annotation).replace("typing.", "").replace("collections.abc.", "")


def _stored_fields(instance: Any) -> dict[str, Any]:
    values = asdict(instance)
    return {
        item.name: values[item.name]
        for item in fields(instance)
        if item.name in _FORMAT_1_KEYS or values[item.name] != item.default
    }


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _check_fields(instance: Any) -> None:
    for name, annotation in get_type_hints(type(instance)).items():
        value = getattr(instance, name)
        if not matches(value, annotation):
            raise InputError(f"{name} must be {describe(annotation)}, got {value!r:.80}")
        object.__setattr__(instance, name, _as_tuples(value))


def _check_keys(cls: Any, values: Any) -> None:
    expected = {item.name for item in fields(cls)}
    given = set(values) if isinstance(values, dict) else set()
    for fault, keys in (
        ("missing", (expected & _FORMAT_1_KEYS) - given),
        ("unknown", given - expected),
    ):
        if keys:
            raise InputError(f"{fault} keys: {', '.join(sorted(keys))}")
