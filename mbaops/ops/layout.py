"""Moves maps between the layouts NCHW and NHWC, which torch calls contiguous and channels_last."""

from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import needs_reference
from mbaops.selection.backend import backend_of
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.problem import has_nhwc_strides

_FORMATS = {False: torch.contiguous_format, True: torch.channels_last}

_change = dispatch.define(
    "change_layout(Tensor x, bool nhwc) -> Tensor",
    lambda x, nhwc: dispatch.new_map(x, x.shape, nhwc),
)


def is_nhwc(x: Tensor) -> bool:
    """Whether ``x`` is a map in NHWC, or a view of one."""
    return has_nhwc_strides(x.stride())


def _copy(x: Tensor, nhwc: bool) -> Tensor:
    return x.contiguous(memory_format=_FORMATS[nhwc])


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, nhwc: bool) -> Tensor:
        ctx.nhwc = nhwc
        return _change(x, nhwc)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad if needs_reference(grad) else _in_layout(grad, not ctx.nhwc), None


def _transpose(x: Tensor, nhwc: bool) -> Tensor:
    return _Transpose.apply(x, nhwc) if dispatch.needs_grad(x) else _change(x, nhwc)


_CHOICE = Choice(
    "change_layout", _copy, kernel=Candidate(_transpose, "change_layout", lambda p: p.float32)
)


def _in_layout(x: Tensor, nhwc: bool) -> Tensor:
    if x.is_contiguous(memory_format=_FORMATS[nhwc]):
        return x
    dense = x.is_contiguous(memory_format=_FORMATS[not nhwc])
    return (_CHOICE.pick(x) if dense else _copy)(x, nhwc)


def _for_kernels(x: Tensor, nhwc: bool) -> Tensor:
    if x.dim() != 4 or x.is_contiguous(memory_format=_FORMATS[nhwc]) or not backend_of(x):
        return x
    return _in_layout(x, nhwc)


def to_nhwc(x: Tensor) -> Tensor:
    """``x`` as a dense NHWC map. The reference keeps the caller's layout, here and below."""
    return _for_kernels(x, True)


def to_nchw(x: Tensor) -> Tensor:
    """``x`` as a dense NCHW map."""
    return _for_kernels(x, False)


def in_layout_of(x: Tensor, result: Tensor) -> Tensor:
    """The map ``result`` in the layout of the map ``x``."""
    return _for_kernels(result, is_nhwc(x))


def pixel_rows(x: Tensor) -> Tensor:
    """A map (N, C, H, W) as a matrix (N * H * W, C), which is a view if the map is NHWC."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def as_map(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of ``pixel_rows``, with the batch, height and width of ``like``."""
    return rows.view(like.shape[0], *like.shape[2:], rows.shape[1]).permute(0, 3, 1, 2)
