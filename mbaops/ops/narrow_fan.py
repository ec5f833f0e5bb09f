"""Several 1x1 convolutions of one map in one pass, so that its gradient is written only once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch, narrow_conv
from mbaops.ops.autograd import needs_reference, reference_gradients
from mbaops.ops.tf32 import precision_traits
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.reference.geometry import POINTWISE
from mbaops.reference.narrow_conv import narrow_conv2d as _reference
from mbaops.selection.choice import Candidate, Choice
from mbaops.selection.defaults.espnet import has_tensor_cores
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

# The forward and backward kernels, by whether they run on tensor cores.
_KERNELS = {
    False: (narrow_conv.direct_forward, narrow_conv.direct_backward),
    True: (narrow_conv.mma_forward, narrow_conv.mma_backward),
}


class _Fan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mma: bool, widths: list[int], x: Tensor, weight: Tensor, *addends: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.mma, ctx.widths = mma, widths
        options = POINTWISE, False, x.shape[2:], widths, list(addends)
        return x.view_as(x), *_KERNELS[mma][0](
            [x], weight, *options, *NO_EPILOGUE.kernel_arguments()
        )

    @staticmethod
    def backward(ctx: Any, of_alias: Tensor | None, *given: Tensor | None) -> tuple[Any, ...]:
        x, weight = saved = ctx.saved_tensors
        grads = [
            x.new_zeros((len(x), width, *x.shape[2:])) if grad is None else grad
            for grad, width in zip(given, ctx.widths, strict=True)
        ]
        _, _, want_x, want_weight, *want_addends = ctx.needs_input_grad
        others = [] if of_alias is None else [of_alias]
        of_x = of_weight = None
        if any([needs_reference(grad) for grad in (*grads, *others)]) and (want_x or want_weight):
            of_x, of_weight = reference_gradients(_reference, saved, torch.cat(grads, 1))
            of_x = None if of_x is None else sum(others, of_x)
        elif want_x or want_weight:
            options = (POINTWISE, False, others, want_weight, want_x)
            of_weight, of_x = _KERNELS[ctx.mma][1](grads, [x], weight, *options)
        own = (of_x if want_x else None, of_weight if want_weight else None)
        return None, None, *own, *grads[: len(want_addends)]


def _stock(widths: list[int], x: Tensor, weight: Tensor, *addends: Tensor) -> tuple[Tensor, ...]:
    outs = _reference(x, weight).split(widths, 1)
    return x, *(map(torch.add, outs, addends) if addends else outs)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    widths = [n for n in (p.operand[0] - p.out_channels, p.out_channels) if n]
    addends = [draw.map(width) for width in widths if "addends" in p.traits]
    return widths, draw.map(), draw.weight(*p.operand, wide="half_weight" not in p.traits), *addends


_CHOICE = Choice(
    "narrow_fan",
    _stock,
    _sample,
    direct=Candidate(lambda *given: _Fan.apply(False, *given), "narrow_conv_forward"),
    tensor_cores=Candidate(
        lambda *given: _Fan.apply(True, *given),
        "narrow_conv_mma_forward",
        lambda p: has_tensor_cores(p) and "many" not in p.traits,
    ),
)


def fan_out(
    x: Tensor, weights: Sequence[Tensor], addends: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """An alias of ``x``, then ``conv2d(x, weight) + addend`` for each weight, in NCHW.

    There may be no addends at all. Other readers of ``x`` should read the alias, whose gradient the
    backward kernel adds as it writes its own.
    """
    widths = [len(weight) for weight in weights]
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0].contiguous()
    traits = ("addends",) * (len(addends) > 0) + ("many",) * (len(widths) > narrow_conv.MOST_PARTS)
    chosen = _CHOICE.pick(
        x,
        dispatch.needs_grad(x, weight),
        operand=weight.shape,
        out_channels=widths[-1],
        traits=traits + precision_traits(x, weight),
    )
    return chosen(widths, x, weight, *addends)
