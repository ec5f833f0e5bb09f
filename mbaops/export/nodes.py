"""Inserting and replacing nodes in an ONNX graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper, numpy_helper


class Nodes(list[Any]):
    """A graph's nodes in their new order. The names of added values begin with `prefix`."""

    def __init__(self, graph: Any, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.values = {value.name: value for value in (*graph.input, *graph.value_info)}

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Appends a node and names its output. An input is a value's name, or a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"{self.prefix}_{len(self)}"
        self.append(helper.make_node(op_type, names, [output], f"node_{output}", **attributes))
        return output

    def constant(self, values: Any) -> str:
        name = f"{self.prefix}_constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def array(self, name: str) -> np.ndarray | None:
        """The values of one of the graph's own constants, or None if it is computed."""
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def fixed_size(self, name: str) -> list[int] | None:
        """The height and width of a map, or None unless both are fixed."""
        sides = self.values[name].type.tensor_type.shape.dim[2:] if name in self.values else []
        size = [side.dim_value for side in sides]
        return size if len(size) == 2 and all(size) else None

    def store(self) -> None:
        """Puts the nodes in the graph, and drops the constants that only replaced nodes read."""
        graph = self.graph
        unread = _inputs(graph.node) - _inputs(self)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in unread:
                del graph.initializer[index]
        del graph.node[:]
        graph.node.extend(self)


#: Takes a node, and adds the nodes that replace it, if any.
Rule = Callable[[Nodes, Any], None]


def _inputs(nodes: Any) -> set[str]:
    return {name for node in nodes for name in node.input}


def attributes_of(node: Any) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def replace_nodes(graph: Any, op_type: str, rule: Rule) -> None:
    """Applies a rule to each node of a type. The last node that it adds takes over the output."""
    nodes = Nodes(graph, rule.__name__)
    for node in graph.node:
        count = len(nodes)
        if node.op_type == op_type:
            rule(nodes, node)
        if len(nodes) > count:
            nodes[-1].output[:] = node.output
        else:
            nodes.append(node)
    nodes.store()
