"""The stride, padding and dilation of a convolution."""

from collections.abc import Sequence
from typing import NamedTuple


class ConvGeometry(NamedTuple):
    """Each setting for the height and for the width, in the order in which raw ops take them."""

    stride_h: int = 1
    stride_w: int = 1
    padding_h: int = 0
    padding_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1

    @property
    def stride(self) -> tuple[int, int]:
        return self.stride_h, self.stride_w

    @property
    def padding(self) -> tuple[int, int]:
        return self.padding_h, self.padding_w

    @property
    def dilation(self) -> tuple[int, int]:
        return self.dilation_h, self.dilation_w

    def output_size(self, shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, int]:
        """The height and width of the result, from the shapes of the input and the weight."""
        stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w = self
        return (
            (shape[2] + 2 * padding_h - dilation_h * (weight_shape[2] - 1) - 1) // stride_h + 1,
            (shape[3] + 2 * padding_w - dilation_w * (weight_shape[3] - 1) - 1) // stride_w + 1,
        )


#: The geometry of a 1x1 convolution that keeps the size.
POINTWISE = ConvGeometry()
