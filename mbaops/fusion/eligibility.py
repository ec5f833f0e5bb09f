"""Whether a kernel may read a layer's weights in place of calling it.

Users hook, prune, parametrise, wrap and replace layers. Such a layer has to be called.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from mbaops._compat import is_hooked, pads_itself
from mbaops.ops.checks import operand_dtypes
from mbaops.ops.prepared import Prepared
from mbaops.reference.geometry import ConvGeometry

_Class = TypeVar("_Class", bound=type)

#: The attribute in which `freeze` gives a layer its `Prepared`.
PREPARED = "mbaops_prepared"


def computes_as(stock: type) -> Callable[[_Class], _Class]:
    """Marks a class, but not its subclasses, as computing exactly what ``stock`` does."""

    def mark(cls: Any) -> Any:
        cls.same_as = cls, stock
        return cls

    return mark


def stock_type(layer: object) -> type:
    """The class of ``layer``, or the one that it `computes_as`."""
    cls = type(layer)
    mark = getattr(cls, "same_as", None)
    return mark[1] if mark and mark[0] is cls else cls


def is_unmodified(layer: Any, *types: type) -> bool:
    """Whether ``layer`` is exactly one of ``types``, and nothing hooks its calls."""
    return (type(layer) in types or stock_type(layer) in types) and not is_hooked(layer)


def is_sequence(layer: Any) -> bool:
    """Whether ``layer`` is an ``nn.Sequential`` that only calls its children in turn."""
    cls: Any = stock_type(layer)
    stock = nn.Sequential
    return (
        isinstance(layer, stock) and cls.forward is stock.forward and cls.__call__ is stock.__call__
    )


def settings_of(conv: nn.Module) -> tuple[Any, ...]:
    """A convolution's kernel size, stride, padding, dilation, groups and padding mode."""
    state = conv.__dict__  # several times faster than a module's attributes
    window = state["kernel_size"], state["stride"], state["padding"], state["dilation"]
    return *window, state["groups"], state["padding_mode"]


def is_pointwise(conv: Any) -> bool:
    """Whether a convolution is a matrix product at each pixel."""
    if pads_itself(conv):
        window = window_of(conv, (1, 1, 1, 1))
        if window is None or any(window.geometry.padding + window.extra):
            return False
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def is_unmodified_pointwise(layer: Any) -> bool:
    return is_unmodified(layer, nn.Conv2d) and is_pointwise(layer)


def is_depthwise(conv: Any) -> bool:
    """Whether a convolution has one filter for each channel."""
    return bool(conv.groups == conv.in_channels == conv.out_channels)


def is_same_3x3(conv: Any) -> bool:
    """Whether a convolution is an undilated 3x3 that keeps the size by padding with zeros."""
    return settings_of(conv) == ((3, 3), (1, 1), (1, 1), (1, 1), conv.groups, "zeros")


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def geometry_of(conv: Any) -> ConvGeometry | None:
    """None unless the convolution pads with zeros, and equally on opposite sides."""
    return None if pads_itself(conv) else _declared_geometry(conv)


def _declared_geometry(conv: Any) -> ConvGeometry | None:
    stride, dilation, padding = conv.stride, conv.dilation, conv.padding
    # Stock also takes a single number for any of these three.
    if conv.padding_mode != "zeros" or not (_is_pair(stride) and _is_pair(dilation)):
        return None
    if isinstance(padding, str):
        totals = [
            d * (k - 1) * (padding == "same")
            for d, k in zip(dilation, conv.kernel_size, strict=True)
        ]
        if totals[0] % 2 or totals[1] % 2:
            return None
        padding = totals[0] // 2, totals[1] // 2
    return ConvGeometry(*stride, *padding, *dilation) if _is_pair(padding) else None


class Window(NamedTuple):
    """A geometry, and the further rows and columns of zeros that follow the map."""

    geometry: ConvGeometry
    extra: tuple[int, int]

    def output_size(self, shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, int]:
        padded = *shape[:2], shape[2] + self.extra[0], shape[3] + self.extra[1]
        return self.geometry.output_size(padded, weight_shape)


def window_of(conv: Any, shape: Sequence[int]) -> Window | None:
    """`geometry_of`, which also follows TensorFlow's "same" padding of a map of this shape."""
    if (geometry := _declared_geometry(conv)) is None or not pads_itself(conv):
        return None if geometry is None else Window(geometry, (0, 0))
    if not hasattr(conv, "static_padding"):  # timm's layer pads for each input anew
        axes = zip(shape[2:], conv.kernel_size, conv.stride, conv.dilation, strict=True)
        rows, columns = [max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in axes]
        top, left, extra = rows // 2, columns // 2, (rows % 2, columns % 2)
    elif is_unmodified(layer := conv.static_padding, nn.ZeroPad2d, nn.Identity):
        left, right, top, bottom = getattr(layer, "padding", (0, 0, 0, 0))
        extra = bottom - top, right - left
        if min(top, left, *extra) < 0:
            return None
        top, left = top + geometry.padding_h, left + geometry.padding_w
    else:
        return None
    return Window(ConvGeometry(*geometry.stride, top, left, *geometry.dilation), extra)


#: The values of `settings_of` that the narrow convolution's kernels take.
_NARROW = [
    ((size, size), (stride, stride), (padding, padding), (1, 1), 1, "zeros")
    for size in (1, 3, 2)
    for stride in (1, 2)
    for padding in range(size)
]


def is_narrow(conv: Any) -> bool:
    """Whether a layer is an unmodified convolution of a geometry that `ops.narrow_conv` takes."""
    if not is_unmodified(conv, nn.Conv2d, nn.ConvTranspose2d):
        return False
    found = settings_of(conv)
    return found in _NARROW and conv.output_padding == (0, 0)


def is_strided(x: Any) -> bool:
    """Whether ``x`` is an ordinary floating-point tensor, and not a sparse or nested one."""
    floating = isinstance(x, Tensor) and x.dtype.is_floating_point
    return floating and x.layout == torch.strided and not x.is_nested


def is_map(x: Any) -> bool:
    return is_strided(x) and x.dim() == 4


def takes(weight: Tensor, x: Tensor) -> bool:
    """Whether a layer with this weight computes ``x`` without raising an error."""
    ordinary = type(weight) is nn.Parameter or type(weight) is Tensor or type(weight) is type(x)
    fits = weight.dtype == x.dtype or weight.dtype in operand_dtypes(x)
    return ordinary and fits and weight.device == x.device


def prepared_of(layer: nn.Module) -> Prepared | None:
    """A frozen layer's derived weights. A compiled graph derives its own."""
    return None if torch.compiler.is_compiling() else layer.__dict__.get(PREPARED)
