"""An ONNX model in float16, by ONNX Runtime's converter. Inputs and outputs keep their types."""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxscript import ir, optimizer

from mbaops.export.calibration import measure_ranges

# Float16 ends at 65504. The rest is headroom for images other than the measured ones.
_LARGEST_VALUE = 8192


def to_half(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Leaves in float32 what float16 cannot hold: stored pixels, coordinates and large values."""
    model = copy.deepcopy(model)
    graph = model.graph
    peaks = measure_ranges(model, inputs)
    peaks |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in _floats(graph)}
    large = {name for name, values in peaks.items() if not (np.abs(values) < _LARGEST_VALUE).all()}
    features = _features(graph)
    kept = [
        node
        for node in graph.node
        if node.op_type == "LayerNormalization"  # OpenCV refuses its weights in float16.
        or features.isdisjoint(node.output)
        or not large.isdisjoint([*node.input, *node.output])
    ]
    _give_own_constants(graph, kept)
    names = {node.name for node in kept}
    converted = ir.from_proto(
        convert_float_to_float16(model, keep_io_types=True, node_block_list=list(names))
    )
    _undo_round_trips(converted.graph, names)
    converted.graph.sort()
    optimizer.remove_unused_nodes(converted)
    return ir.to_proto(converted)


def _floats(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]


def _features(graph: onnx.GraphProto) -> set[str]:
    """The results of convolutions and dense layers, and all that follows from their values."""
    features: set[str] = set()
    for node in graph.node:
        is_layer = node.op_type in ("Conv", "ConvTranspose", "Gemm")
        if is_layer or (node.op_type != "Shape" and not features.isdisjoint(node.input)):
            features.update(node.output)
    return features


def _give_own_constants(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """The converter would round a constant that these nodes share with others."""
    floats = {tensor.name: tensor for tensor in _floats(graph)}
    own = {name: f"{name}/float32" for node in nodes for name in node.input if name in floats}
    for name, new_name in own.items():
        graph.initializer.append(floats[name])
        graph.initializer[-1].name = new_name
    for node in nodes:
        node.input[:] = [own.get(name, name) for name in node.input]


def _undo_round_trips(graph: ir.Graph, kept: set[str]) -> None:
    """The converter casts to float16 and back even between two nodes that it keeps in float32."""

    def before_cast(value: ir.Value | None, to: ir.DataType) -> ir.Value | None:
        node = value.producer() if value is not None else None
        is_cast = node is not None and node.op_type == "Cast" and node.name not in kept
        return node.inputs[0] if node and is_cast and node.attributes["to"].value == to else None

    for node in graph:
        for index, value in enumerate(node.inputs):
            source = before_cast(before_cast(value, ir.DataType.FLOAT), ir.DataType.FLOAT16)
            if source is not None and source.dtype == ir.DataType.FLOAT:
                node.replace_input_with(index, source)
