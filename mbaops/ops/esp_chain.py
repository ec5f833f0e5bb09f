"""Residual ESP blocks in a row as one step of autograd, which keeps one wide map for each block.

That map is the norm's input. In backward, the next block's 1x1 applies the norm and the PReLU to it
as it reads it, and one gradient map passes through all blocks in place.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbaops.ops import dispatch, esp_pyramid, narrow_conv, norm_act
from mbaops.ops.narrow_conv import POINTWISE
from mbaops.reference.esp_pyramid import RATES
from mbaops.reference.esp_pyramid import esp_pyramid as _reference_pyramid
from mbaops.reference.narrow_conv import narrow_conv2d as _reference_conv
from mbaops.reference.norm_act import NormAct

_ARMS = len(RATES)


class Block(NamedTuple):
    """A block's 1x1 weight, its arms' weights followed by any depthwise ones, and its tail."""

    reduce: Tensor
    arms: list[Tensor]
    tail: NormAct

    def parameters(self) -> list[Any]:
        return [self.reduce, *self.tail[2:5], *self.arms]


def _split(flat: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    remaining = iter(flat)
    return [list(islice(remaining, count)) for count in counts]


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: list[Block], x: Tensor, *parameters: Tensor | None) -> Tensor:
        kept: list[Tensor | None] = [x, *parameters]
        for reduce, arms, tail in blocks:
            (reduced,) = narrow_conv.raw_forward(
                [x], reduce, POINTWISE, False, x.shape[2:], [len(reduce)], [], *norm_act.NO_TAIL
            )
            merged = esp_pyramid.raw_forward(reduced, arms, x, *norm_act.NO_TAIL)
            del x  # so that its memory, still in the cache, can take the next
            x, mean, variance = norm_act.raw_forward([merged], None, *tail[:8], False)
            norm_act.update_running(tail, x, mean, variance)
            kept += [reduced, merged, *((mean, variance) if tail.batch_statistics else tail[:2])]
        ctx.save_for_backward(*kept)
        ctx.counts = [len(block.parameters()) for block in blocks]
        ctx.settings = [block.tail[5:8] for block in blocks]
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, *saved = ctx.saved_tensors
        total = sum(ctx.counts)
        results = _split(saved[total:], [4] * len(ctx.counts))
        if torch.is_grad_enabled():

            def chain(x: Tensor, *flat: Any) -> Tensor:
                blocks = zip(_split(flat, ctx.counts), results, ctx.settings, strict=True)
                for (reduce, *rest), result, settings in blocks:
                    tail, arms = norm_act.saved_tail([*result[2:], *rest[:3]], settings), rest[3:]
                    reduced = _reference_conv(x, reduce)
                    x = _reference_pyramid(reduced, arms[:_ARMS], arms[_ARMS:], x, tail)
                return x

            return None, *dispatch.reference_gradients(chain, [first, *saved[:total]], grad)

        parameters = _split(saved, ctx.counts)
        tails = [
            (*result[2:], *own[1:4], *settings[:2])
            for result, own, settings in zip(results, parameters, ctx.settings, strict=True)
        ]
        # What each block's input was made from.
        sources = [(first, norm_act.NO_TAIL), *zip([r[1] for r in results], tails, strict=True)]
        grads: list[Tensor | None] = []
        for i in reversed(range(len(results))):
            reduce, _, _, _, *arms = parameters[i]
            reduced, merged = results[i][:2]
            norm = (*tails[i], ctx.settings[i][2])
            if grads:
                of_tail = norm_act.raw_backward_in_place(grad, merged, *norm)
            else:  # the first gradient is the caller's
                *of_tail, _, grad = norm_act.raw_backward(grad, [merged], None, *norm, False, True)
            of_reduced, *of_arms = esp_pyramid.raw_backward(grad, reduced, arms)
            source, tail = sources[i]
            of_reduce = narrow_conv.raw_backward_in_place(grad, of_reduced, source, reduce, *tail)
            grads[:0] = [of_reduce, *of_tail, *of_arms]
        wanted = ctx.needs_input_grad[1:]
        return None, *(g if w else None for g, w in zip([grad, *grads], wanted, strict=True))


def esp_chain(x: Tensor, blocks: list[Block]) -> Tensor:
    """``x = esp_pyramid(conv2d(x, reduce), arms, residual=x, tail)`` for each block, in NCHW.

    The tails end in PReLU, and ``narrow_conv.has_raw_ops(x)`` must hold.
    """
    return _Chain.apply(blocks, x, *(tensor for block in blocks for tensor in block.parameters()))
