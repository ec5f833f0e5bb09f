"""Shows ONNX Runtime's quantiser which dynamic sizes are equal.

Its shape inference stops where two maps meet whose sizes it cannot prove equal, such as a resized
map and a convolution's. A Reshape of one to the other's size, which moves no data, is the proof.
"""

from typing import Any

from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

from mbaops.export.nodes import Nodes

_JOINS = {"Add", "And", "Concat", "Div", "MatMul", "Max", "Min", "Mul", "Sub", "Where"}
_JOINS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}

#: A number, or the tensor and axis to read the size from. 0 keeps a size, as it does in Reshape.
_Side = int | tuple[str, int]


class _Survey(SymbolicShapeInference):
    """The quantiser's own inference, which notes each needed Reshape and goes on as after it."""

    def __init__(self, model: Any) -> None:
        super().__init__(2**31 - 1, auto_merge=False, guess_output_rank=False, verbose=0)
        self.traced = {value.name: _sides(value) for value in model.graph.value_info}
        self._preprocess(model)
        while self.run_:
            self.needed: dict[str, dict[str, list[_Side]]] = {}
            self.is_complete = self._infer_impl()

    def _onnx_infer_single_node(self, node: Any) -> None:
        if node.op_type in _JOINS:
            self.needed[node.output[0]] = self._equate(node)
        super()._onnx_infer_single_node(node)

    def _equate(self, node: Any) -> dict[str, list[_Side]]:
        shapes = {name: _sides(self.known_vi_[name]) for name in node.input}
        rank = max(map(len, shapes.values()))
        free = {-1, -2} if node.op_type == "MatMul" else set()
        if node.op_type == "Concat":
            free = {node.attribute[0].i % rank - rank}
        first: dict[int, tuple[str, int]] = {}
        targets: dict[str, list[_Side]] = {}
        for name, sides in shapes.items():
            target: list[_Side] = [0] * len(sides)
            for axis, side in enumerate(sides):
                if name in self.traced and side.dim_param and self.traced[name][axis].dim_value:
                    target[axis] = side.dim_value = self.traced[name][axis].dim_value
                elif side.dim_param and axis - len(sides) not in free:
                    other, other_axis = first.setdefault(axis - len(sides), (name, axis))
                    if side != shapes[other][other_axis]:
                        side.CopyFrom(shapes[other][other_axis])
                        target[axis] = other, other_axis
            if any(target):
                targets[name] = target
        return targets


def state_equal_sizes(model: Any) -> None:
    """Adds the Reshapes, unless the inference would fail even with them."""
    _hide_computed_ends(model.graph)
    try:
        survey = _Survey(model)
    except Exception:  # The tool has no error type, and the file runs without this step.
        return
    if not survey.is_complete:
        return
    nodes = Nodes(model.graph, "equal_sizes")
    renamed: dict[str, str] = {}

    def read(side: _Side) -> str:
        if isinstance(side, int):
            return nodes.constant([side])
        return nodes.add("Shape", renamed.get(side[0], side[0]), start=side[1], end=side[1] + 1)

    for node in model.graph.node:
        for name, target in survey.needed.get(node.output[0], {}).items():
            shape = nodes.add("Concat", *map(read, target), axis=0)
            renamed[name] = nodes.add("Reshape", renamed.get(name, name), shape)
        node.input[:] = [renamed.get(name, name) for name in node.input]
        nodes.append(node)
    nodes.store()


def _hide_computed_ends(graph: Any) -> None:
    """The inference takes a crop to such an end for no crop at all, unless it cannot follow it."""
    nodes = Nodes(graph, "hidden_end")
    for node in graph.node:
        if node.op_type == "Slice" and node.input[2] not in nodes.constants:
            node.input[2] = nodes.add("Tile", node.input[2], [1])
        nodes.append(node)
    nodes.store()


def _sides(value: Any) -> Any:
    return value.type.tensor_type.shape.dim
