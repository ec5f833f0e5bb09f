"""Residual ESP blocks in a row as one step of autograd, which keeps one wide map for each block.

That map is the input of the block's norm. In the backward pass, the next block's 1x1 applies the
norm and the activation to it as it reads it, and one gradient map passes through all blocks in
place.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from mbaops.ops import esp_pyramid, narrow_conv, norm_act
from mbaops.ops.autograd import differentiable
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.geometry import POINTWISE
from mbaops.reference.narrow_conv import narrow_conv2d as reference_conv


class Block(NamedTuple):
    """A block's epilogue, the weight of its 1x1, and the weights of its pyramid."""

    epilogue: Epilogue
    reduce: Tensor
    arms: Sequence[Tensor]
    winograd: bool = False

    def tensors(self) -> list[Any]:
        return [*self.epilogue.tensors(), self.reduce, *self.arms]

    def with_statistics(self, mean: Any, variance: Any) -> "Block":
        return self._replace(epilogue=norm_act.with_statistics(self.epilogue, mean, variance))


def _unflatten(outline: Any, tensors: Sequence[Any]) -> tuple[list[Block], list[Any]]:
    """The blocks whose `tensors()` begin a list, and the rest of it.

    The outline holds each block's epilogue without tensors, its algorithm and its tensors' count.
    """
    remaining, blocks = iter(tensors), []
    for settings, winograd, count in outline:
        epilogue, reduce, *arms = norm_act.unflatten(settings, list(islice(remaining, count)))
        blocks.append(Block(epilogue, reduce, arms, winograd))
    return blocks, list(remaining)


def _forward(outline: Any, x: Tensor, *tensors: Any) -> Any:
    inputs, maps, statistics = [x], [], []
    for block in _unflatten(outline, tensors)[0]:
        options: Any = POINTWISE, False, x.shape[2:], block.reduce.shape[:1], []
        (reduced,) = narrow_conv.direct_forward(
            [x], block.reduce, *options, *NO_EPILOGUE.kernel_arguments()
        )
        merged = esp_pyramid.forward(reduced, block.arms, x, NO_EPILOGUE, block.winograd)
        del x  # so that its memory, which is still in the cache, can take the next block's input
        x, mean, variance = norm_act.forward([merged], block.epilogue)
        inputs += block.with_statistics(mean, variance).tensors()
        maps += [reduced, merged]
        statistics += [mean, variance]
    return (x, *statistics), inputs + maps


def _backward(outline: Any, wanted: Any, grad: Tensor, x: Tensor, *saved: Any) -> Any:
    blocks, maps = _unflatten(outline, saved)
    reduced, merged = maps[::2], maps[1::2]
    grads: list[Tensor | None] = []
    for i in reversed(range(len(blocks))):
        epilogue, reduce, arms, winograd = blocks[i]
        if grads:
            norm = *epilogue.kernel_arguments(), epilogue.batch_statistics
            of_epilogue = [None, None, *norm_act.backward_in_place(grad, merged[i], *norm)]
        else:  # the first gradient belongs to the caller, so it is not overwritten
            *of_epilogue, _, grad = norm_act.backward(grad, [merged[i]], epilogue)
        of_reduced, *of_arms = esp_pyramid.backward(grad, reduced[i], arms, winograd)
        # The block's input was the previous block's epilogue of its own merged map.
        source, before = (merged[i - 1], blocks[i - 1].epilogue) if i else (x, NO_EPILOGUE)
        of_reduce = narrow_conv.backward_in_place(
            grad, of_reduced, source, reduce, *before.kernel_arguments()
        )
        grads = [*of_epilogue, of_reduce, *of_arms, *grads]
    return grad, *grads


def _reference(outline: Any, x: Tensor, *tensors: Any) -> Tensor:
    for block in _unflatten(outline, tensors)[0]:
        epilogue, reduce, arms, _ = block.with_statistics(None, None)
        x = esp_pyramid.reference(reference_conv(x, reduce), arms, x, epilogue)
    return x


_training = differentiable("EspStage", _forward, _backward, _reference, statistics=True)


def esp_stage(x: Tensor, blocks: Sequence[Block]) -> Tensor:
    """``x = esp_pyramid(conv2d(x, reduce), arms, x, epilogue)`` for each block, on the CPU."""
    bare = [block.with_statistics(None, None) for block in blocks]
    outline = [
        (
            block.epilogue.with_tensors(),
            esp_pyramid.trains_by_winograd(x, block.arms),
            len(block.tensors()),
        )
        for block in bare
    ]
    tensors = [t for block in bare for t in block.tensors()]
    out, *statistics = _training(outline, x, *tensors)
    for block, mean, variance in zip(blocks, statistics[::2], statistics[1::2], strict=True):
        norm_act.update_running(block.epilogue, out, mean, variance)
    return out
