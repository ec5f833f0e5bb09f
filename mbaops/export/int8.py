"""An ONNX model with layers in int8, by ONNX Runtime's quantiser.

Three choices are measured on training images: which layers gain time, which ranges keep the logits
closest, and which layers cost too much accuracy and so stay in float32.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from mbaops.export.calibration import measure_ranges
from mbaops.export.nodes import attributes_of
from mbaops.export.report import Int8Layers
from mbaops.export.trials import Trials
from mbaops.inference.onnx_file import OnnxPredictor

# The mIoU that may be lost on training images. Unseen ones, with more close calls, lose more.
_ALLOWED_LOSS = 0.002
_LAYERS = ("Conv", "Gemm", "MatMul")
# The range of a layer's output takes the place of one of these after it.
_ACTIVATIONS = ("Relu", "Clip")
# Converting a layer's inputs and outputs pays only with enough products for each of them.
# These bounds are timed, and a later one must be clearly faster to be taken.
_LEAST_INTENSITIES, _CLEARLY_FASTER = (32, 0, 128), 0.95
_GROUPS, _COMPARED_IMAGES = 12, 4

_Ranges = dict[str, tuple[np.ndarray, np.ndarray]]


def to_int8(model: onnx.ModelProto, trials: Trials) -> tuple[onnx.ModelProto, Int8Layers]:
    intensities = _intensities(model.graph)
    if not intensities:
        raise ValueError("it has no convolution or dense layer")
    measured = measure_ranges(model, trials.inputs(), _LAYERS + _ACTIVATIONS)
    # The extremes clip nothing, and the images' mean extremes leave finer steps.
    widest = {name: (rows[:, 0].min(), rows[:, 1].max()) for name, rows in measured.items()}
    typical = {name: (rows[:, 0].mean(), rows[:, 1].mean()) for name, rows in measured.items()}

    def file(layers: Sequence[str], ranges: _Ranges) -> OnnxPredictor:
        return OnnxPredictor(_quantized(model, layers, ranges).SerializeToString())

    layers = _fastest(intensities, lambda sets: trials.seconds([file(s, widest) for s in sets]))
    error = _logit_error(trials)
    ranges = min(widest, typical, key=lambda ranges: error(file(layers, ranges)))
    kept = _least_sensitive(layers, partial(file, ranges=ranges), error, trials)
    counts = len(kept), len(intensities) - len(layers), len(layers) - len(kept)
    return _quantized(model, kept, ranges), Int8Layers(*counts)


def _fastest(
    intensities: dict[str, float], seconds: Callable[[list[tuple[str, ...]]], list[float]]
) -> tuple[str, ...]:
    sets = [
        tuple(name for name, intensity in intensities.items() if intensity >= least)
        for least in _LEAST_INTENSITIES
    ]
    sets = list(dict.fromkeys(filter(None, sets)))
    times = seconds(sets)
    return sets[int(np.argmin([times[0] * _CLEARLY_FASTER, *times[1:]]))]


def _least_sensitive(
    layers: Sequence[str],
    file: Callable[[Sequence[str]], OnnxPredictor],
    error: Callable[[OnnxPredictor], float],
    trials: Trials,
) -> Sequence[str]:
    """Drops groups of neighbouring layers, the most harmful first, until the loss is allowed."""
    score = trials.score(trials.reference)
    loss = score - trials.score(file(layers))
    if loss > _ALLOWED_LOSS:
        groups = [part.tolist() for part in np.array_split(layers, min(_GROUPS, len(layers)))]
        groups.sort(key=lambda group: error(file(group)))
        while loss > _ALLOWED_LOSS and len(groups) > 1:
            groups.pop()
            layers = [name for group in groups for name in group]
            loss = score - trials.score(file(layers))
    return layers


def _logit_error(trials: Trials) -> Callable[[OnnxPredictor], float]:
    """A file's squared error, which ranks files more steadily than the masks of a few images do."""
    classifies = trials.reference.config.task == "classification"
    inputs = list(trials.inputs(None if classifies else _COMPARED_IMAGES))
    expected = [trials.reference.run(images)[0] for images in inputs]
    return lambda file: sum(
        float(np.square(file.run(images)[0] - logits).mean())
        for images, logits in zip(inputs, expected, strict=True)
    )


def _intensities(graph: onnx.GraphProto) -> dict[str, float]:
    """For each layer with constant weights, its products for each value of input and output."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    found = {}
    for node in graph.node:
        if node.op_type in _LAYERS and len(shape := shapes.get(node.input[1], ())) >= 2:
            groups = attributes_of(node).get("group", 1)
            found[node.name] = float(np.prod(shape)) / (shape[0] + shape[1] * groups)
    return found


def _quantized(model: onnx.ModelProto, layers: Sequence[str], ranges: _Ranges) -> onnx.ModelProto:
    outputs = {node.output[0] for node in model.graph.node if node.name in layers}
    activations = [
        node.name
        for node in model.graph.node
        if node.op_type in _ACTIVATIONS and node.input[0] in outputs
    ]
    quantizer = QDQQuantizer(
        copy.deepcopy(model),
        per_channel=True,
        # With weights of 7 bits, the 16-bit sums of processors without VNNI cannot saturate.
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[*layers, *activations],
        nodes_to_exclude=[],
        op_types_to_quantize=_LAYERS + _ACTIVATIONS,
        extra_options={},
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model
