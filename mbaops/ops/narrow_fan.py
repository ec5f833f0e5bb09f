"""Several 1x1 convolutions of one map in one pass, so that its gradient is written only once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import narrow_conv
from mbaops.ops.autograd import needs_reference, reference_gradients
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.reference.geometry import POINTWISE
from mbaops.reference.narrow_conv import narrow_conv2d as _reference


class _Fan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, widths: list[int], x: Tensor, weight: Tensor, *addends: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.widths = widths
        options = POINTWISE, False, x.shape[2:], widths, list(addends)
        outs = narrow_conv.direct_forward([x], weight, *options, *NO_EPILOGUE.kernel_arguments())
        return x.view_as(x), *outs

    @staticmethod
    def backward(ctx: Any, of_alias: Tensor | None, *given: Tensor | None) -> tuple[Any, ...]:
        x, weight = saved = ctx.saved_tensors
        grads = [
            x.new_zeros((len(x), width, *x.shape[2:])) if grad is None else grad
            for grad, width in zip(given, ctx.widths, strict=True)
        ]
        _, want_x, want_weight, *want_addends = ctx.needs_input_grad
        others = [] if of_alias is None else [of_alias]
        of_x = of_weight = None
        if any([needs_reference(grad) for grad in (*grads, *others)]) and (want_x or want_weight):
            of_x, of_weight = reference_gradients(_reference, saved, torch.cat(grads, 1))
            of_x = None if of_x is None else sum(others, of_x)
        elif want_x or want_weight:
            options = (POINTWISE, False, others, want_weight, want_x)
            of_weight, of_x = narrow_conv.direct_backward(grads, [x], weight, *options)
        own = (of_x if want_x else None, of_weight if want_weight else None)
        return None, *own, *grads[: len(want_addends)]


def fan_out(
    x: Tensor, weights: Sequence[Tensor], addends: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """An alias of ``x``, then ``conv2d(x, weight) + addend`` for each weight, in NCHW.

    There may be no addends at all. Other readers of ``x`` should read the alias, whose gradient the
    backward kernel adds as it writes its own. Only the CPU has these kernels.
    """
    return _Fan.apply([len(weight) for weight in weights], x, torch.cat(list(weights)), *addends)
