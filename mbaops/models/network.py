"""What training, prediction and export need from a network, and an adapter for other modules."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbaops._compat import is_exporting
from mbaops.errors import InputError
from mbaops.models.config import ModelConfig
from mbaops.ops.resize import resize

_WRAPPED = "module."


class Network(nn.Module):
    """A module that turns normalised images (N, C, H, W) of any size into logits (N, K, H, W).

    A classifier returns (N, K). If a network ends in a bilinear upsampling, it overrides `logits`,
    so that the loss and the argmax never hold logits of the full size.
    """

    config: ModelConfig
    #: How `logits` are resized to the input's size, as in `F.interpolate`.
    align_corners = False

    def logits(self, x: Tensor) -> Tensor:
        """The logits before their last upsampling."""
        return self(x)

    def backbone_module(self) -> nn.Module | None:
        """The part that is usually pretrained."""
        return _child(self, "backbone")

    def output_layer(self) -> tuple[str, nn.Module] | None:
        """The layer that has an output for each class, with its name in the state dict."""
        return _last_layer(self, self.config.num_outputs)


class Adapter(Network):
    """Makes a `Network` of any `module` that returns logits, and leaves that module as it is.

    The two share their parameters, and their state dicts have the same keys. An input of a size
    that the module cannot take is padded at the bottom and right, and its logits are cropped.
    """

    #: The shortest side that the module takes.
    smallest_side = 1

    def __init__(self, module: nn.Module, config: ModelConfig) -> None:
        super().__init__()
        self.module, self.config, self.training = module, config, module.training
        self.align_corners = isinstance(module, Network) and module.align_corners
        self.register_state_dict_post_hook(_remove_prefix)
        self.register_load_state_dict_pre_hook(_restore_prefix)

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the size of `x`."""
        return self._resized(self.logits(x), x.shape[2:])

    def logits(self, x: Tensor) -> Tensor:
        if x.dim() != 4 or x.shape[1] != self.config.in_channels:
            raise InputError(
                f"{self.config.architecture} takes images (N, {self.config.in_channels}, H, W), "
                f"got shape {tuple(x.shape)}"
            )
        height, width = x.shape[2:]
        if fixed := self.config.fixed_size:
            fitted = F.interpolate(x, fixed, mode="bilinear")
            return self._resized(self._checked(fitted), (height, width))
        if self.config.size_multiple == self.smallest_side == 1:
            return self._checked(x)
        size = self._padded(height), self._padded(width)
        if not is_exporting() and size == (height, width):
            return self._checked(x)
        logits = self._checked(F.pad(x, (0, size[1] - width, 0, size[0] - height)))
        if logits.dim() == 2:
            return logits
        return self._resized(logits, size).narrow(2, 0, height).narrow(3, 0, width)

    def run(self, x: Tensor) -> Tensor:
        """The module's logits for an input of a size that it takes."""
        is_network = isinstance(self.module, Network)
        return logits_in(self.module.logits(x) if is_network else self.module(x))  # type: ignore[operator]

    def backbone_module(self) -> nn.Module | None:
        if isinstance(self.module, Network):
            return self.module.backbone_module()
        # Hugging Face's models name the child that is their backbone.
        prefix = getattr(self.module, "base_model_prefix", "")
        return _child(self.module, "backbone", "encoder", prefix)

    def output_layer(self) -> tuple[str, nn.Module] | None:
        return _last_layer(self.module, self.config.num_outputs)

    def _padded(self, side: int) -> Any:
        multiple = self.config.size_multiple
        side = (side + multiple - 1) // multiple * multiple
        return torch.sym_max(side, self.smallest_side) if self.smallest_side > multiple else side

    def _checked(self, x: Tensor) -> Tensor:
        logits, config = self.run(x), self.config
        classifies = config.task == "classification"
        if logits.dim() != (2 if classifies else 4) or logits.shape[1] != config.num_outputs:
            raise InputError(
                f"{config.architecture} returned shape {tuple(logits.shape)} for images of shape "
                f"{tuple(x.shape)}; expected (N, {config.num_outputs}{', H, W' * (not classifies)})"
            )
        return logits

    def _resized(self, logits: Tensor, size: Any) -> Tensor:
        if logits.dim() == 2 or all(map(_is_same, logits.shape[2:], size)):
            return logits
        return resize(logits, size, self.align_corners)


def logits_in(output: Any) -> Tensor:
    """A module's result itself, torchvision's `["out"]`, or Hugging Face's `.logits`."""
    found = output
    if isinstance(output, Mapping):
        found = output.get("out", output.get("logits"))
    elif not isinstance(output, Tensor):
        found = getattr(output, "logits", None)
    if isinstance(found, Tensor) and found.is_floating_point():
        return found
    given = f"a tensor of {found.dtype}" if isinstance(found, Tensor) else type(output).__name__
    keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
    raise InputError(
        'a model must return logits: a floating-point tensor, a dict with one under "out", or an '
        f"object with one as .logits. This one returned {given}{keys}"
    )


def _is_same(side: int, other: int) -> bool:
    """Comparing two symbolic sizes would tie an export to the outcome for its example."""
    if isinstance(side, int) and isinstance(other, int):
        return side == other
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(side == other)


def _child(module: nn.Module, *names: str) -> nn.Module | None:
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)


def layers_of_width(module: nn.Module, outputs: int) -> list[tuple[str, nn.Module]]:
    """The convolutions and linear layers that have so many outputs, with their names."""
    return [
        (name, layer)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
        and getattr(layer, "out_features", getattr(layer, "out_channels", None)) == outputs
    ]


def _last_layer(module: nn.Module, outputs: int) -> tuple[str, nn.Module] | None:
    """Auxiliary heads, which only help in training, are passed over."""
    layers = reversed(layers_of_width(module, outputs))
    return next(((name, layer) for name, layer in layers if not name.startswith("aux")), None)


def _remove_prefix(_module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    _rename(state, prefix + _WRAPPED, prefix)


def _restore_prefix(_module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, prefix + _WRAPPED)


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    moved = {new + key[len(old) :]: state.pop(key) for key in list(state) if key.startswith(old)}
    state.update(moved)
