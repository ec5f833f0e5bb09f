"""The order in which another library's block calls its children, as lists for the matcher.

A plan holds names and not layers, so a child that is replaced or hooked later takes effect.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from mbaops._compat import children_of
from mbaops.fusion import run
from mbaops.fusion.matcher import Add, Layer, add_in_place, add_reversed
from mbaops.fusion.tracing import record_calls

_SCALARS = (bool, int, float, str, type(None))


class Sum(NamedTuple):
    """Stands in a step for adding the value with this number."""

    value: int
    add: Callable[[Tensor, Tensor], Tensor]


class Step(NamedTuple):
    """Layers that run in turn on one value. Value 0 is the input, and value i + 1 ends step i."""

    source: int
    #: Each is the path of a child, or a sum.
    layers: tuple[tuple[str, ...] | Sum, ...]


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    #: The value to return, or a list of them.
    result: int | list[int]
    #: The attributes that the block's ``forward`` may have branched on.
    flags: dict[str, Any]
    #: The names of the children of the block, and of each container that it reaches into.
    outline: dict[tuple[str, ...], list[str]]

    def holds_for(self, block: nn.Module) -> bool:
        """Whether the block would still make the calls that it made when it was traced."""
        for name, value in self.flags.items():
            if getattr(block, name, None) != value:
                return False
        return all([_names(_find(block, path)) == names for path, names in self.outline.items()])

    def layers(self, step: Step, block: nn.Module, values: Any) -> list[Layer]:
        return [
            Add(values[layer.value], layer.add) if isinstance(layer, Sum) else _find(block, layer)
            for layer in step.layers
        ]

    def run(self, block: nn.Module, x: Any) -> Any:
        """What ``block.forward(x)`` gives."""
        values = [x]
        for step in self.steps:
            values.append(run(self.layers(step, block, values), values[step.source], strict=True))
        result = self.result
        return values[result] if isinstance(result, int) else [values[i] for i in result]


def _find(block: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        block = children_of(block)[name]
    return block


def _names(module: nn.Module) -> list[str]:
    return [name for name, child in children_of(module).items() if child is not None]


def trace(block: nn.Module) -> Plan | None:
    """None unless ``forward`` only calls children and adds, alike in training and in evaluation."""
    found = _steps_of(record_calls(block, training=False), block)
    if found is None or found != _steps_of(record_calls(block, training=True), block):
        return None
    steps, result = found
    paths = [layer for step in steps for layer in step.layers if not isinstance(layer, Sum)]
    containers = sorted({path[:end] for path in paths for end in range(len(path))})
    inherited = vars(nn.Module())
    flags = {k: copy.copy(v) for k, v in vars(block).items() if k not in inherited and _is_flag(v)}
    if "grad_checkpointing" in flags:
        flags["grad_checkpointing"] = False  # the plan holds only while it is off
    return Plan(steps, result, flags, {path: _names(_find(block, path)) for path in containers})


def _is_flag(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(item, (int, str)) for item in value.values())
    return isinstance(value, _SCALARS)


def _steps_of(graph: fx.Graph | None, block: nn.Module) -> tuple[tuple[Step, ...], Any] | None:
    """The steps and the result, or None for a graph that a plan cannot express."""
    if graph is None:
        return None
    start, *nodes, end = graph.nodes
    # Each chain of nodes with one reader, by its last node: its first input, and its layers.
    chains: dict[fx.Node, tuple[fx.Node, list[Any]]] = {}

    def open_length(node: fx.Node) -> int:
        return len(chains[node][1]) if node in chains and len(node.users) == 1 else 0

    for node in nodes:
        # A value that nothing reads was computed for a side effect, such as a hook.
        if not node.users or node.kwargs or list(node.args) != node.all_input_nodes:
            return None
        layer: Any
        if node.op == "call_module" and len(node.args) == 1:
            (source,), layer = node.args, tuple(node.target.split("."))
            overwrites = getattr(_find(block, layer), "inplace", False)
        elif node.target in (operator.add, operator.iadd):
            (source, other), overwrites = node.args, node.target is operator.iadd
            layer = Sum(other, add_in_place if overwrites else torch.add)
            if not overwrites and open_length(other) > open_length(source):
                source, layer = other, Sum(source, add_reversed)
        else:
            return None
        if overwrites and len(source.users) > 1:
            return None
        first, layers = chains.pop(source) if open_length(source) else (source, [])
        chains[node] = first, [*layers, layer]
    numbers: dict[Any, int] = {node: i for i, node in enumerate([start, *chains])}

    def numbered(layer: Any) -> Any:
        return Sum(numbers[layer.value], layer.add) if isinstance(layer, Sum) else layer

    steps = tuple(
        Step(numbers[first], tuple(map(numbered, rest))) for first, rest in chains.values()
    )
    (result,) = end.args
    is_list = isinstance(result, list)
    if not steps or not all(isinstance(r, fx.Node) for r in (result if is_list else [result])):
        return None
    return steps, [numbers[node] for node in result] if is_list else numbers[result]
