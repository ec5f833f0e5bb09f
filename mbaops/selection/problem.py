"""A call of an op, described by everything that the choice of a candidate may depend on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mbaops._compat import as_constant
from mbaops.reference.geometry import POINTWISE, ConvGeometry
from mbaops.selection.hardware import Hardware

# Tuning treats all sizes up to the same bound alike. There are two bounds in each doubling.
_BOUNDS = (*range(8), *(step << shift for shift in range(2, 62) for step in (2, 3)))
# A GPU times a class of shapes unasked, so its classes are few: only the number of pixels counts,
# with a bound at each fourfold. Maps of more values than this fill any card, and are one class.
_GPU_BOUNDS = tuple(4**power for power in range(5, 13))
_MOST_TIMED_VALUES = 1 << 24
# The batch, height and width at which a kernel is checked: one with no aligned row, and one with.
_SMALL_SIZES = (2, 13, 19), (3, 8, 16)


def has_nhwc_strides(strides: Sequence[int]) -> bool:
    """Whether a map's channels are closer in memory than its columns."""
    return len(strides) == 4 and bool(strides[1] > 0 and strides[1] < strides[3])


class Problem(NamedTuple):
    """The first five fields describe the first input. An op gives the others if it has them."""

    hardware: Hardware
    dtype: torch.dtype
    #: (N, C, H, W), or the rows and columns of a matrix.
    shape: tuple[int, ...]
    nhwc: bool
    #: Whether a backward pass follows.
    training: bool
    #: The sizes of what else the op takes: its weight, which is (out, in, kH, kW) for a
    #: convolution, or else for example the windows to pool with. None of them follows the image's.
    operand: tuple[int, ...] = ()
    weight_nhwc: bool = False
    geometry: ConvGeometry = POINTWISE
    #: The channels of the result, where the weight does not tell them.
    out_channels: int = 0
    #: Properties of the call that an op names itself, such as "norm" or "transposed".
    traits: tuple[str, ...] = ()
    #: The height and width of the result, for an op that resizes.
    to_size: tuple[int, ...] = ()

    @property
    def cuda(self) -> bool:
        return self.hardware.name == "cuda"

    @property
    def half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def float32(self) -> bool:
        return self.dtype == torch.float32

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        return self.shape[2], self.shape[3]

    @property
    def area(self) -> int:
        return self.shape[2] * self.shape[3]

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.area

    @property
    def values(self) -> int:
        return self.pixels * self.shape[1]

    @property
    def window(self) -> tuple[int, int]:
        """A convolution's kernel size."""
        return self.operand[2], self.operand[3]

    @property
    def out_size(self) -> tuple[int, int]:
        """The height and width of a convolution's result."""
        return self.geometry.output_size(self.shape, self.operand)

    @property
    def out_pixels(self) -> int:
        height, width = self.out_size
        return self.shape[0] * height * width

    def shape_class(self) -> str:
        """A name that similar problems share, under which tuning keeps its verdict."""
        if self.cuda and len(self.shape) == 4:
            return f"{self.variant()} up to {self._pixel_bound()} pixels"
        flags = {"nhwc": self.nhwc, "training": self.training, "weight_nhwc": self.weight_nhwc}
        words = [str(self.dtype), *(name for name, on in flags.items() if on), *self.traits]
        groups = self.shape, (*self.operand, *self.to_size), self.geometry, (self.out_channels,)
        return " ".join(words + ["x".join([str(_bound(n)) for n in group]) for group in groups])

    def _most_timed_pixels(self) -> int:
        weight_channels = self.operand[:1] if len(self.operand) == 4 else ()
        return _MOST_TIMED_VALUES // max(self.channels, self.out_channels, *weight_channels)

    def _pixel_bound(self) -> int:
        for bound in _GPU_BOUNDS:
            if bound >= self._most_timed_pixels() or self.pixels <= bound:
                return bound
        return _GPU_BOUNDS[-1]

    def _growth(self) -> tuple[int, ...]:
        """About how many times the result is as high as the input, for an op that resizes."""
        height = self.size[0]
        return tuple([min(_bound((size + height // 2) // height), 16) for size in self.to_size[:1]])

    def variant(self) -> tuple[Any, ...]:
        """All that can select code in a kernel except the size of the images, as constants."""
        groups = (self.channels, self.out_channels), self.operand, self.geometry
        sizes = [tuple([as_constant(n) for n in group]) for group in groups]
        flags = [bool(as_constant(on)) for on in (self.nhwc, self.training, self.weight_nhwc)]
        return self.dtype, *flags, self.traits, *sizes, self._growth()

    @staticmethod
    def small_ones(hardware: Hardware, variant: tuple[Any, ...]) -> list["Problem"]:
        """Problems of a `variant` on small images."""
        dtype, nhwc, training, weight_nhwc, traits, widths, operand, settings, growth = variant
        geometry, (channels, out_channels), problems = ConvGeometry(*settings), widths, []
        details = nhwc, training, operand, weight_nhwc, geometry, out_channels, traits
        # A window that is not padded needs more room.
        windows = operand[2:] if len(operand) == 4 else (1, 1)
        axes = zip(windows, geometry.dilation, geometry.padding, strict=True)
        lost = [max(dilation * (window - 1) - 2 * padding, 0) for window, dilation, padding in axes]
        for batch, height, width in _SMALL_SIZES:
            size = height + lost[0], width + lost[1]
            to_size = tuple(max(times * n - n % 2, n // 3) for times in growth for n in size)
            problems.append(Problem(hardware, dtype, (batch, channels, *size), *details, to_size))
        return problems

    def for_timing(self) -> "Problem":
        """This problem, with fewer images or rows if it is larger than any GPU needs to be busy."""
        most, (height, width) = self._most_timed_pixels(), self.size
        batch = min(max(most // self.area, 1), self.batch)
        least = self.small_ones(self.hardware, self.variant())[0].size[0]
        rows = min(max(most // width, least), height)
        to_size = self.to_size and (max(self.to_size[0] * rows // height, 1), self.to_size[1])
        return self._replace(shape=(batch, self.channels, rows, width), to_size=to_size)


def _bound(size: Any) -> int:
    # Comparisons, unlike logarithms, also work on the symbolic sizes of torch.compile.
    for bound in _BOUNDS:
        if size <= bound:
            return bound
    return _BOUNDS[-1]
