"""Dense convolution layers that run on the fastest kernel for their shape."""

import torch
from torch import Tensor, nn

from mbaops.nn.plain import is_plain, is_pointwise, stock_type
from mbaops.ops.dense_conv import dense_conv2d


def is_dense(conv: nn.Module) -> bool:
    """Whether `conv` is a plain, ungrouped, zero-padded convolution."""
    return (
        isinstance(conv, nn.Conv2d)
        and stock_type(conv) in (nn.Conv2d, DenseConv2d)
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def is_plain_pointwise(conv: nn.Module) -> bool:
    """Whether a matrix product with the weight of `conv` may stand in for calling it."""
    if is_plain(conv, FrozenConv2d):
        return not conv.relu and is_pointwise(conv)
    return is_plain(conv, nn.Conv2d, DenseConv2d) and is_pointwise(conv)


class DenseConv2d(nn.Conv2d):
    """`nn.Conv2d`, with the same arguments and state, computed by `dense_conv2d`."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_dense(self) or isinstance(self.padding, str):
            return super().forward(input)
        return dense_conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation)

    def frozen(self) -> nn.Module:
        return FrozenConv2d(self) if is_dense(self) else self


class FrozenConv2d(nn.Module):
    """A dense convolution for inference, with an optional residual and ReLU in the same pass."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: nn.Conv2d, relu: bool = False) -> None:
        super().__init__()
        assert not isinstance(conv.padding, str)
        self.stride, self.padding, self.dilation = conv.stride, conv.padding, conv.dilation
        self.kernel_size, self.groups, self.relu = conv.kernel_size, 1, relu
        weight = conv.weight.detach().contiguous(memory_format=torch.channels_last)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if conv.bias is None else nn.Parameter(conv.bias, requires_grad=False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return dense_conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, residual, self.relu
        )

    def extra_repr(self) -> str:
        return (
            f"weight={tuple(self.weight.shape)}, stride={self.stride}, "
            f"dilation={self.dilation}, relu={self.relu}"
        )
