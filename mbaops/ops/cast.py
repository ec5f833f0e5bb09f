"""Casts several tensors in one launch, and their gradients in one more."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops import _compat
from mbaops.ops import dispatch
from mbaops.ops.autograd import needs_reference
from mbaops.selection.backend import backend_of


def _copies(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    copies = [torch.empty_like(t, dtype=dtype) for t, dtype in zip(tensors, dtypes, strict=True)]
    _compat.for_each("copy_", copies, list(tensors))
    return copies


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies = _copies(tensors, [dtype] * len(tensors))
        ctx.dtypes = [tensor.dtype for tensor in tensors]
        ctx.set_materialize_grads(False)
        wanted = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*[c for c, on in zip(copies, wanted, strict=True) if not on])
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        given = [i for i, grad in enumerate(grads) if grad is not None]
        if not given or needs_reference(grads[given[0]]):
            return None, *grads  # autograd casts each of them
        copies = iter(_copies([grads[i] for i in given], [ctx.dtypes[i] for i in given]))
        return None, *[None if grad is None else next(copies) for grad in grads]


def cast_together(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any]:
    """``tensor.to(dtype)`` for each tensor that is not None."""
    changes = [tensor is not None and tensor.dtype != dtype for tensor in tensors]
    sources: list[Any] = [t for t, changed in zip(tensors, changes, strict=True) if changed]
    if len(sources) < 2 or torch.compiler.is_compiling() or not backend_of(sources[0]):
        copies = iter([tensor.to(dtype) for tensor in sources])
    elif dispatch.needs_grad(*sources):
        copies = iter(_Cast.apply(dtype, *sources))
    else:
        copies = iter(_copies(sources, [dtype] * len(sources)))
    return [next(copies) if changed else t for t, changed in zip(tensors, changes, strict=True)]
