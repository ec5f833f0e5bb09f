"""The peers that run a stock ONNX export on the CPU: ONNX Runtime and OpenVINO."""

import copy
import functools
import hashlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import mbaops
from mbaops.atomic import write_file
from mbaops.benchmarks.case import Function, Step, Workload
from mbaops.extras import import_without_telemetry

#: These are timed beside the peers, but never count as the fastest. The first is less exact. The
#: second is ONNX Runtime while all other sides are held to an instruction set, which it cannot be.
INT8, UNHELD = NOT_COUNTED = "openvino int8", "onnxruntime unheld"


class _Applied(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _kept(path: Path | None, make: Callable[[], bytes]) -> bytes:
    if path is None:
        return make()
    if not path.exists():
        write_file(path, make(), durable=False)
    return path.read_bytes()


def _place_in(cache: Path | None, stock: Function, inputs: Sequence[Tensor]) -> Path | None:
    """A module's file is named by its layers, its weights and its inputs' shapes."""
    if cache is None or not isinstance(stock, nn.Module):
        return None
    digest = hashlib.sha256(f"{torch.__version__} {stock} {[x.shape for x in inputs]}".encode())
    for tensor in stock.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return cache / f"{digest.hexdigest()[:16]}.onnx"


def stock_export(stock: Function, inputs: Sequence[Tensor], cache: Path | None = None) -> bytes:
    """What ``torch.onnx.export`` makes of the definition, for inputs of these shapes alone."""

    def export() -> bytes:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with mbaops.use_reference(), redirect_stdout(io.StringIO()):
            program = torch.onnx.export(_Applied(copy.deepcopy(stock)).eval(), tuple(inputs))
        assert program is not None
        return bytes(program.model_proto.SerializeToString())

    return _kept(_place_in(cache, stock, inputs), export)


def _in_int8(model: bytes, images: Tensor) -> bytes:
    """Quantises only the layers' weights and inputs. OpenVINO is no faster with more than that."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    proto = onnx.load_from_string(model)
    reader = SimpleNamespace(get_next=[None, {proto.graph.input[0].name: images.numpy()}].pop)
    op_types = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            proto,
            path := Path(folder, "int8.onnx"),
            reader,
            op_types_to_quantize=op_types,
            per_channel=True,
            activation_type=QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": op_types, "QuantizeBias": False},
        )
        return path.read_bytes()


def in_onnxruntime(model: bytes, inputs: Sequence[Tensor]) -> Step:
    onnxruntime = import_without_telemetry("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [torch.from_numpy(session.run(None, feed)[0])]


@functools.cache
def openvino_core() -> Any:
    """Each core installs its own stack for signal handlers, so a process must have only one.

    If two end in the wrong order, the stack is left freed, and the next Ctrl-C is a crash.
    """
    return import_without_telemetry("openvino").Core()


def _in_openvino(model: bytes, inputs: Sequence[Tensor]) -> Step:
    core = openvino_core()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    infer = functools.partial(request.infer, arrays, share_inputs=True, share_outputs=True)
    return lambda: [torch.from_numpy(infer()[0])]


def runtime_steps(workload: Workload, cache: Path | None = None) -> dict[str, Step]:
    """A step for each runtime that is installed. ``cache`` is a folder that keeps the files."""
    if not (find_spec("onnxruntime") and find_spec("onnxscript")):
        return {}
    stock, inputs = workload.stock, [tensor.detach() for tensor in workload.inputs]
    model = stock_export(stock, inputs, cache)
    name = UNHELD if os.environ.get("ONEDNN_MAX_CPU_ISA") else "onnxruntime"
    steps = {name: in_onnxruntime(model, inputs)}
    if not find_spec("openvino"):
        return steps
    steps["openvino"] = _in_openvino(model, inputs)
    if isinstance(stock, nn.Module) and inputs[0].shape[1] == 3:  # a whole network, on images
        path = _place_in(cache, stock, inputs)
        try:
            int8 = _kept(
                path and path.with_suffix(".int8"), functools.partial(_in_int8, model, inputs[0])
            )
            steps[INT8] = _in_openvino(int8, inputs)
        except Exception as failure:  # The quantiser and the runtime share no error type.
            warnings.warn(f"OpenVINO cannot run this network in int8: {failure}", stacklevel=1)
    return steps
