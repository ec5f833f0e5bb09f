"""Turns a pair of kernels into a differentiable function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbaops import _compat
from mbaops.ops.dispatch import needs_grad


def needs_reference(grad: Tensor) -> bool:
    """Whether a backward pass has to be differentiable itself, or gets a batch of gradients."""
    return torch.is_grad_enabled() or (
        not torch.compiler.is_compiling() and _compat.is_batched(grad)
    )


def reference_gradients(
    reference: Callable[..., Any], inputs: Sequence[Tensor | None], grad: Any
) -> list[Tensor | None]:
    """The gradients of ``reference(*inputs)``, by stock autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients apart where one input is also, or is computed from, another.
        inputs = [t if t is None else t.view_as(t) for t in inputs]
        wanted = [t for t in inputs if t is not None and t.requires_grad]
        out = reference(*inputs)
    found = iter(
        torch.autograd.grad(out, wanted, grad, create_graph=create_graph, allow_unused=True)
        if wanted
        else ()
    )
    return [next(found) if t is not None and t.requires_grad else None for t in inputs]


def differentiable(
    name: str,
    forward: Callable[..., tuple[Any, Sequence[Tensor | None]]],
    backward: Callable[..., Sequence[Tensor | None]],
    reference: Callable[..., Any],
    statistics: bool = False,
) -> Callable[..., Any]:
    """A function ``f(options, *inputs)`` of tensors, any of which may be None.

    Args:
        name: names the node in the graph.
        forward: ``(options, *inputs)`` gives the output and the tensors to save. Those begin with
            the inputs. An input that is only added to the output need not be saved: with None in
            its place, it gets the output's gradient.
        backward: ``(options, wanted, grad, *saved)`` gives a gradient for each input. Those that
            are not ``wanted`` are ignored. With several outputs, ``grad`` is a tuple.
        reference: ``(options, *inputs)`` in stock PyTorch, for when `needs_reference`.
        statistics: whether the outputs after the first are statistics, which have no gradient.
    """

    def run_forward(ctx: Any, options: Any, *inputs: Tensor | None) -> Any:
        out, saved = forward(options, *inputs)
        ctx.options = options
        ctx.save_for_backward(*saved)
        if statistics:
            ctx.mark_non_differentiable(*out[1:])
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
        return out

    def run_backward(ctx: Any, first: Tensor | None, *others: Tensor) -> tuple[Tensor | None, ...]:
        options, saved, wanted = ctx.options, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if first is None:
            return (None,) * (1 + len(wanted))
        grad = (first, *others) if others and not statistics else first
        if needs_reference(first):
            grads: Any = reference_gradients(
                partial(reference, options), saved[: len(wanted)], grad
            )
        else:
            grads = backward(options, wanted, grad, *saved)
        results: list[Tensor | None] = [None]
        for i, want in enumerate(wanted):
            results.append((first if saved[i] is None else grads[i]) if want else None)
        return tuple(results)

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    def call(options: Any, *inputs: Tensor | None) -> Any:
        if needs_grad(*inputs):
            return function.apply(options, *inputs)
        return forward(options, *inputs)[0]

    return call


def differentiable_in_float32(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], reference: Any
) -> Callable[..., Any]:
    """`differentiable` for inputs in a half type, upcast for each pass. The output is float32.

    It saves only the inputs, as they were given, so it keeps no more than a half-type layer does.
    """

    def upcast(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            with torch.autocast("cpu", enabled=False):
                return function(*[a.float() if isinstance(a, Tensor) else a for a in arguments])

        return run

    def keeping_inputs(options: Any, *inputs: Tensor | None) -> tuple[Tensor, Any]:
        return upcast(forward)(options, *inputs)[0], inputs

    return differentiable(name, keeping_inputs, upcast(backward), upcast(reference))
