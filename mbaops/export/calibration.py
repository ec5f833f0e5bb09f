"""The range of each tensor of an ONNX model on some images, by ONNX Runtime's calibrator."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import create_calibrator


def measure_ranges(
    model: onnx.ModelProto, inputs: Iterable[np.ndarray], op_types: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """The least and greatest value (inputs, 2) of the float tensors at all or some operators."""
    found: dict[str, list[np.ndarray]] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        calibrator = create_calibrator(path, op_types, str(path.with_stem("augmented")))
        for images in inputs:
            # Its reader ends with None. It would merge each input's ranges with the last one's.
            reader = SimpleNamespace(get_next=[None, {"image": images}].pop)
            calibrator.calibrate_tensors_range = None
            calibrator.collect_data(reader)
            for name, data in calibrator.calibrate_tensors_range.items():
                found.setdefault(name, []).append(np.ravel(data.range_value))
    return {name: np.stack(rows) for name, rows in found.items()}
