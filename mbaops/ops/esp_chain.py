"""Residual ESP blocks in a row as one step of autograd, which keeps one wide map for each block.

That map is the norm's input. In backward, the next block's 1x1 applies the norm and the PReLU to it
as it reads it, and one gradient map passes through all blocks in place.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbaops.ops import dispatch, esp_pyramid, narrow_conv, norm_act
from mbaops.ops.narrow_conv import POINTWISE
from mbaops.ops.norm_act import NO_TAIL, kernel_arguments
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
        return [self.reduce, *norm_act.parameters_of(self.tail), *self.arms]

    def with_parameters(self, tensors: Iterator[Any]) -> "Block":
        """A copy that takes its ``parameters`` from the iterator."""
        reduce, weight, bias, slope = islice(tensors, 4)
        tail = self.tail._replace(weight=weight, bias=bias, slope=slope)
        return Block(reduce, list(islice(tensors, len(self.arms))), tail)


def _reference(blocks: list[Block], x: Tensor, *parameters: Tensor) -> Tensor:
    remaining = iter(parameters)
    for block in blocks:
        reduce, arms, tail = block.with_parameters(remaining)
        if tail.batch_statistics:
            tail = tail._replace(running_mean=None, running_var=None)
        x = _reference_pyramid(_reference_conv(x, reduce), arms[:_ARMS], arms[_ARMS:], x, tail)
    return x


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: list[Block], x: Tensor, *parameters: Tensor | None) -> Tensor:
        kept: list[Tensor | None] = [x, *parameters]
        ctx.blocks = []
        for reduce, arms, tail in blocks:
            (reduced,) = narrow_conv.raw_forward(
                [x], reduce, POINTWISE, False, x.shape[2:], [len(reduce)], [], *NO_TAIL
            )
            merged = esp_pyramid.raw_forward(reduced, arms, x, *NO_TAIL)
            del x  # so that its memory, still in the cache, can take the next
            x, mean, variance = norm_act.raw_forward(
                [merged], None, *kernel_arguments(tail), tail.batch_statistics, False
            )
            if tail.batch_statistics:
                norm_act.update_running(tail, x, mean, variance)
                tail = tail._replace(running_mean=mean, running_var=variance)
            ctx.blocks.append(Block(reduce, arms, tail))
            kept += [reduced, merged]
        ctx.save_for_backward(*kept)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, maps = saved[: len(wanted)], saved[len(wanted) :]
        if torch.is_grad_enabled():
            return None, *dispatch.reference_gradients(
                partial(_reference, ctx.blocks), inputs, grad
            )
        parameters = iter(inputs[1:])
        blocks = [block.with_parameters(parameters) for block in ctx.blocks]
        reduced, merged = maps[::2], maps[1::2]
        # Block i read tails[i](sources[i]), and ended with tails[i + 1](sources[i + 1]).
        sources = [inputs[0], *merged]
        tails = [NO_TAIL, *(kernel_arguments(block.tail) for block in blocks)]
        grads: list[Tensor | None] = []
        for i, (reduce, arms, tail) in reversed(list(enumerate(blocks))):
            norm = (*tails[i + 1], tail.batch_statistics)
            if grads:
                of_tail = norm_act.raw_backward_in_place(grad, merged[i], *norm)
            else:  # the first gradient is the caller's
                *of_tail, _, grad = norm_act.raw_backward(
                    grad, [merged[i]], None, *norm, False, True
                )
            of_reduced, *of_arms = esp_pyramid.raw_backward(grad, reduced[i], arms)
            of_reduce = narrow_conv.raw_backward_in_place(
                grad, of_reduced, sources[i], reduce, *tails[i]
            )
            grads[:0] = [of_reduce, *of_tail, *of_arms]
        return None, *(g if w else None for g, w in zip([grad, *grads], wanted, strict=True))


def esp_chain(x: Tensor, blocks: list[Block]) -> Tensor:
    """``x = esp_pyramid(conv2d(x, reduce), arms, residual=x, tail)`` for each block, in NCHW.

    The tails end in PReLU, and ``narrow_conv.has_raw_ops(x)`` must hold.
    """
    return _Chain.apply(blocks, x, *(tensor for block in blocks for tensor in block.parameters()))
