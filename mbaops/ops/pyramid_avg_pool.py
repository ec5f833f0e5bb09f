"""Average pooling with several windows in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.autograd import needs_reference, reference_gradients
from mbaops.ops.layout import in_layout_of
from mbaops.reference.pyramid_avg_pool import pyramid_avg_pool as _reference
from mbaops.selection.choice import Candidate, Choice

_OP = "pyramid_avg_pool"
#: The most grids that a CUDA kernel takes, as in csrc/cuda/pool/cells.h.
MOST_GRIDS = 8


def _fake_forward(x: Tensor, windows: Sequence[int]) -> list[Tensor]:
    n, c, h, w = x.shape
    shapes = [(n, c, (h + size - 1) // size, (w + size - 1) // size) for size in windows]
    return [dispatch.new_map(x, shape, True) for shape in shapes]


_forward = dispatch.define(
    "pyramid_avg_pool_forward(Tensor x, int[] windows) -> Tensor[]", _fake_forward
)
_backward = dispatch.define(
    "pyramid_avg_pool_backward(Tensor[] grads, SymInt[] shape, int[] windows) -> Tensor",
    lambda grads, shape, _: dispatch.new_map(grads[0], shape, True),
)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, windows: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.windows = x.shape, windows
        return tuple(_forward(x, windows))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None]:
        if not needs_reference(grads[0]):
            return _backward(list(grads), ctx.shape, ctx.windows), None
        # The op is linear, so its gradient is the same at any input.
        x = torch.zeros(ctx.shape, dtype=grads[0].dtype, device=grads[0].device, requires_grad=True)
        return reference_gradients(lambda x: _reference(x, ctx.windows), [x], grads)[0], None


def _on_kernel(x: Tensor, windows: Sequence[int]) -> list[Tensor]:
    grids = _Pool.apply(x, windows) if dispatch.needs_grad(x) else _forward(x, windows)
    return [in_layout_of(x, grid) for grid in grids]


_CHOICE = Choice(
    _OP,
    _reference,
    lambda p, draw: (draw.map(), p.operand),
    kernel=Candidate(
        _on_kernel,
        f"{_OP}_forward",
        lambda p: p.operand and (not p.cuda or len(p.operand) <= MOST_GRIDS),
    ),
)


def pyramid_avg_pool(x: Tensor, windows: Sequence[int]) -> list[Tensor]:
    """``[F.avg_pool2d(x, w, ceil_mode=True) for w in windows]``. The kernel works in NHWC."""
    return _CHOICE.pick(x, dispatch.needs_grad(x), operand=tuple(windows))(x, windows)
