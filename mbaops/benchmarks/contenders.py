"""Turns a workload into steps to time: ours and each peer, in both memory formats."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import mbaops
from mbaops._compat import inductor_freezing, mark_static_address
from mbaops.benchmarks.case import Function, Step, Workload
from mbaops.benchmarks.runtimes import runtime_steps

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@dataclass(frozen=True)
class Setting:
    """How a workload is run. In half types, inputs are cast and modules run under autocast."""

    train: bool
    device: str = "cpu"
    dtype: torch.dtype = torch.float32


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


def peer_steps(
    workload: Workload,
    setting: Setting,
    quick: bool,
    compiles: bool = True,
    cache: Path | None = None,
) -> dict[str, Step]:
    """Eager PyTorch; unless ``quick``, also the runtimes installed and ``torch.compile``.

    ``compiles`` can leave out the last, and ``cache`` is a folder that keeps ONNX files.
    """
    make = partial(make_step, inputs=workload.inputs, setting=setting, stock=True)
    steps = {f"eager {name}": make(workload.stock, layout=form) for name, form in LAYOUTS.items()}
    if setting.device != "cpu":
        steps |= {name: make(peer) for name, peer in workload.gpu_peers.items()}
    if quick:
        return steps
    if setting == Setting(train=False):
        steps |= runtime_steps(workload, cache)
    if not compiles:
        return steps
    torch.compiler.reset()
    # Inductor picks the layout of a module's convolutions itself, so one compilation serves.
    for name in ["nhwc"] if isinstance(workload.stock, nn.Module) else LAYOUTS:
        compile_ = partial(_compiled, setting=setting)
        steps[f"compiled {name}"] = make(workload.stock, layout=LAYOUTS[name], transform=compile_)
    return steps
