"""Learns, with torch.fx, the order in which another library's block calls its children.

A plan holds names and not layers, so a child that is replaced or hooked later takes effect.
"""

import copy
import operator
from collections import Counter
from typing import Any, NamedTuple

from torch import fx, nn

from mbaops._compat import children_of
from mbaops.fusion import run
from mbaops.fusion.matcher import Add, Layer

_SCALARS = (bool, int, float, str, type(None))


class Step(NamedTuple):
    """Layers that run in turn on one value. Value 0 is the input, and value i + 1 ends step i."""

    source: int
    #: The path of a child, or the number of a value to add.
    layers: tuple[tuple[str, ...] | int, ...]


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
        return [Add(values[i]) if isinstance(i, int) else _find(block, i) for i in step.layers]

    def run(self, block: nn.Module, x: Any) -> Any:
        """What ``block.forward(x)`` gives."""
        values = [x]
        for step in self.steps:
            values.append(run(self.layers(step, block, values), values[step.source], strict=True))
        result = self.result
        return values[result] if isinstance(result, int) else [values[i] for i in result]

    def runs_of_names(self) -> list[list[str]]:
        """The stretches of children in which each is called once, and read only by the next."""
        calls = Counter(layer for step in self.steps for layer in step.layers)
        runs: list[list[str]] = []
        for step in self.steps:
            runs.append([])
            for layer in step.layers:
                if isinstance(layer, int) or calls[layer] > 1:
                    runs.append([])
                else:
                    runs[-1].append(".".join(layer))
        return runs


def _find(block: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        block = children_of(block)[name]
    return block


def _names(module: nn.Module) -> list[str]:
    return [name for name, child in children_of(module).items() if child is not None]


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def trace(block: nn.Module) -> Plan | None:
    """None unless ``forward`` only calls children and adds, alike in training and in evaluation."""
    found = []
    for training in (False, True):
        twin = copy.copy(block)
        twin.training = training
        try:
            found.append(_steps_of(_ShallowTracer().trace(twin), block))
        except Exception:
            return None
    if found[0] != found[1]:
        return None
    steps, result = found[0]
    paths = [layer for step in steps for layer in step.layers if not isinstance(layer, int)]
    containers = sorted({path[:end] for path in paths for end in range(len(path))})
    inherited = vars(nn.Module())
    flags = {k: copy.copy(v) for k, v in vars(block).items() if k not in inherited and _is_flag(v)}
    return Plan(steps, result, flags, {path: _names(_find(block, path)) for path in containers})


def _is_flag(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(item, (int, str)) for item in value.values())
    return isinstance(value, _SCALARS)


def _steps_of(graph: fx.Graph, block: nn.Module) -> tuple[tuple[Step, ...], int | list[int]]:
    """Raises an error for a graph that a plan cannot express."""
    start, *nodes, end = graph.nodes
    # Each chain of nodes with one reader, by its last node: its first input, and its layers.
    chains: dict[fx.Node, tuple[Any, list[Any]]] = {}

    def open_length(node: fx.Node) -> int:
        return len(chains[node][1]) if node in chains and len(node.users) == 1 else 0

    for node in nodes:
        if node.op == "call_module" and not node.kwargs:
            (source,), layer = node.args, tuple(node.target.split("."))
            if len(source.users) > 1 and getattr(_find(block, layer), "inplace", False):
                raise ValueError("a layer overwrites a value that others read")
        elif node.target is operator.add and len(node.all_input_nodes) == 2:
            source, layer = sorted(node.args, key=open_length, reverse=True)
        else:
            raise ValueError(f"{node.op} {node.target}")
        first, layers = chains.pop(source) if open_length(source) else (source, [])
        chains[node] = first, [*layers, layer]
    numbers = {node: i for i, node in enumerate([start, *chains])}
    steps = tuple(
        Step(numbers[source], tuple(numbers.get(layer, layer) for layer in layers))
        for source, layers in chains.values()
    )
    (result,) = end.args
    return steps, [numbers[node] for node in result] if isinstance(result, list) else numbers[
        result
    ]
