"""A call of an op, described by everything that the choice of a candidate may depend on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mbaops.reference.geometry import POINTWISE, ConvGeometry
from mbaops.selection.hardware import Hardware

# Tuning treats all sizes up to the same bound alike. There are two bounds in each doubling.
_BOUNDS = (*range(8), *(step << shift for shift in range(2, 62) for step in (2, 3)))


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
    #: convolution, or else the size to resize to or the windows to pool with.
    operand: tuple[int, ...] = ()
    weight_nhwc: bool = False
    geometry: ConvGeometry = POINTWISE
    #: The channels of the result, where the weight does not tell them.
    out_channels: int = 0
    #: Properties of the call that an op names itself, such as "norm" or "transposed".
    traits: tuple[str, ...] = ()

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
        flags = {"nhwc": self.nhwc, "training": self.training, "weight_nhwc": self.weight_nhwc}
        words = [str(self.dtype), *(name for name, on in flags.items() if on), *self.traits]
        groups = self.shape, self.operand, self.geometry, (self.out_channels,)
        return " ".join(words + ["x".join([str(_bound(n)) for n in group]) for group in groups])


def _bound(size: Any) -> int:
    # Comparisons, unlike logarithms, also work on the symbolic sizes of torch.compile.
    for bound in _BOUNDS:
        if size <= bound:
            return bound
    return _BOUNDS[-1]
