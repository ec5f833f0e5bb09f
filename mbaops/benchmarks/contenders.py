"""Turns a workload into steps to time: ours and each peer, in both memory formats."""

import copy
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import mbaops
from mbaops._compat import inductor_freezing, mark_static_address
from mbaops.benchmarks.case import Function, Workload
from mbaops.extras import import_without_telemetry

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}

#: Runs once, and returns the output and then any gradients.
Step = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class Setting:
    """How a workload is run. In half types, inputs are cast and modules run under autocast."""

    train: bool
    device: str = "cpu"
    dtype: torch.dtype = torch.float32


class _Applied(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _place(tensor: Tensor, setting: Setting, layout: torch.memory_format) -> Tensor:
    placed = tensor.detach().to(
        setting.device,
        setting.dtype if tensor.is_floating_point() else tensor.dtype,
        memory_format=layout if tensor.dim() == 4 else torch.preserve_format,
    )
    return placed.requires_grad_(setting.train and tensor.requires_grad)


def make_step(
    function: Function,
    inputs: Any,
    setting: Setting,
    layout: torch.memory_format = torch.contiguous_format,
    transform: Callable[[Any], Any] = lambda function: function,
    stock: bool = False,
) -> Step:
    """A step that calls ``transform(function)`` on its own copies of a module and the inputs."""
    inputs = [_place(tensor, setting, layout) for tensor in inputs]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    precision: Callable[[], Any] = nullcontext
    if isinstance(function, nn.Module):
        module = copy.deepcopy(function).to(setting.device).train(setting.train)
        function = module.to(memory_format=layout)  # type: ignore[call-overload]
        leaves += [p for p in module.parameters() if p.requires_grad]
        if setting.dtype.itemsize == 2:
            precision = partial(torch.autocast, torch.device(setting.device).type, setting.dtype)
    function = transform(function)
    path = mbaops.use_reference if stock else nullcontext
    upstream: list[Tensor] = []

    def step() -> list[Tensor]:
        with path(), torch.set_grad_enabled(setting.train):
            with precision():
                out = function(*inputs)
            if not setting.train:
                return [out]
        if not upstream:
            generator = torch.Generator(out.device).manual_seed(0)
            noise = torch.randn(out.shape, generator=generator, device=out.device)
            upstream.append(torch.empty_like(out).copy_(noise))
        return [out, *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)]

    return step


def our_steps(workload: Workload, setting: Setting) -> dict[str, Step]:
    """Ours, in each memory format."""
    frozen = isinstance(workload.ours, nn.Module) and not setting.train
    options: dict[str, Any] = {"transform": mbaops.freeze} if frozen else {}
    return {
        f"mbaops {name}": make_step(workload.ours, workload.inputs, setting, layout, **options)
        for name, layout in LAYOUTS.items()
    }


def graphed(step: Step) -> Step:
    """A step that replays a CUDA graph of ``step``."""
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay


def _compiled(function: Function, setting: Setting) -> Function:
    options: dict[str, Any] = {"triton.cudagraphs": setting.device != "cpu"}
    compiled = torch.compile(function, dynamic=False, options=options)
    # Dynamo must see the freezing switch too, or it passes the weights as inputs. Only the call
    # that compiles pays for setting it.
    first = [inductor_freezing(not setting.train)(lambda *x: compiled(*x))]

    def call(*inputs: Tensor) -> Tensor:
        if setting.device != "cpu":
            torch.compiler.cudagraph_mark_step_begin()
            for tensor in inputs if first else ():
                mark_static_address(tensor)  # or the graph would copy it at each call
        return (first.pop() if first else compiled)(*inputs)

    return call


def _onnx_steps(workload: Workload) -> Iterator[tuple[str, Step]]:
    onnxruntime = import_without_telemetry("onnxruntime")
    inputs = tuple(tensor.detach() for tensor in workload.inputs)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with mbaops.use_reference(), redirect_stdout(io.StringIO()):
        program = torch.onnx.export(_Applied(copy.deepcopy(workload.stock)).eval(), inputs)
    assert program is not None
    model = program.model_proto.SerializeToString()
    arrays = [tensor.numpy() for tensor in inputs]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {node.name: array for node, array in zip(session.get_inputs(), arrays, strict=True)}
    yield "onnxruntime", lambda: [torch.from_numpy(session.run(None, feed)[0])]

    if find_spec("openvino"):
        openvino = import_without_telemetry("openvino")
        core = openvino.Core()
        config = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
        infer = partial(request.infer, arrays, share_inputs=True, share_outputs=True)
        yield "openvino", lambda: [torch.from_numpy(infer()[0])]


def peer_steps(workload: Workload, setting: Setting, quick: bool) -> dict[str, Step]:
    """Eager PyTorch; unless ``quick``, also ``torch.compile`` and the runtimes installed."""
    make = partial(make_step, inputs=workload.inputs, setting=setting, stock=True)
    steps = {f"eager {name}": make(workload.stock, layout=form) for name, form in LAYOUTS.items()}
    if setting.device != "cpu":
        steps |= {name: make(peer) for name, peer in workload.gpu_peers.items()}
    if quick:
        return steps
    torch.compiler.reset()
    # Inductor picks the layout of a module's convolutions itself, so one compilation serves.
    for name in ["nhwc"] if isinstance(workload.stock, nn.Module) else LAYOUTS:
        compile_ = partial(_compiled, setting=setting)
        steps[f"compiled {name}"] = make(workload.stock, layout=LAYOUTS[name], transform=compile_)
    if setting == Setting(train=False) and find_spec("onnxruntime") and find_spec("onnxscript"):
        steps.update(_onnx_steps(workload))
    return steps
