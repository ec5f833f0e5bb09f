"""Several 1x1 convolutions of one map in one pass, so that backward writes its gradient once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch, narrow_conv
from mbaops.ops.norm_act import NO_TAIL
from mbaops.reference.narrow_conv import narrow_conv2d as _reference


class _Fan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, widths: list[int], x: Tensor, weight: Tensor, *addends: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.widths = widths
        geometry = (narrow_conv.POINTWISE, False, x.shape[2:])
        return x, *narrow_conv.raw_forward([x], weight, *geometry, widths, list(addends), *NO_TAIL)

    @staticmethod
    def backward(ctx: Any, relayed: Tensor | None, *given: Tensor | None) -> tuple[Any, ...]:
        x, weight = saved = ctx.saved_tensors
        grads = [
            x.new_zeros((len(x), width, *x.shape[2:])) if grad is None else grad
            for grad, width in zip(given, ctx.widths, strict=True)
        ]
        _, want_x, want_weight, *want_addends = ctx.needs_input_grad
        others = [] if relayed is None else [relayed]
        of_x = of_weight = None
        if torch.is_grad_enabled() and (want_x or want_weight):
            of_x, of_weight = dispatch.reference_gradients(_reference, saved, torch.cat(grads, 1))
            of_x = None if of_x is None else sum(others, of_x)
        elif want_x or want_weight:
            options = (narrow_conv.POINTWISE, False, others, want_weight, want_x)
            of_weight, of_x = narrow_conv.raw_backward(grads, [x], weight, *options)
        own = (of_x if want_x else None, of_weight if want_weight else None)
        return None, *own, *grads[: len(want_addends)]


def fan_out(
    x: Tensor, weights: Sequence[Tensor], addends: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """An alias of ``x``, then ``conv2d(x, weight) + addend`` for each weight, in NCHW.

    There may be no addends at all. Other readers of ``x`` should read the alias, whose gradient the
    backward kernel adds as it writes its own. ``narrow_conv.has_raw_ops(x)`` must hold.
    """
    return _Fan.apply([len(weight) for weight in weights], x, torch.cat(list(weights)), *addends)
