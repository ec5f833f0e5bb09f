"""Records what a module's ``forward`` does with its children, without running them.

``torch.fx.symbolic_trace`` would replace ``nn.Module.__call__`` for every thread of the process, so
this calls a copy of the module whose children are stand-ins.
"""

import copy
import functools
import inspect
import operator
from typing import Any

from torch import fx, nn

from mbaops._compat import children_of


class _Value(fx.Proxy):
    def __iadd__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            # timm's extractors look up by device what their hooks saw, and no hook runs here.
            raise fx.proxy.TraceError("the result depends on the device")
        return super().__getattr__(name)


class _Recorder(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)


@functools.cache
def _stand_in_class(cls: Any) -> Any:
    def record(self: Any, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.recorder.create_proxy("call_module", self.recorded_path, args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": record})


def _stand_in(module: Any, path: str, settings: dict[str, Any]) -> Any:
    twin = object.__new__(_stand_in_class(module.__class__))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
    vars(twin).update(settings, recorded_path=path)
    for name, child in children_of(module).items():
        if child is not None:
            setattr(twin, name, _stand_in(child, f"{path}.{name}" if path else name, settings))
    return twin


def record_calls(module: nn.Module, training: bool) -> fx.Graph | None:
    """The graph of ``module.forward`` without gradient checkpointing, in which each call of a
    submodule is one node. None if ``forward`` branches on its inputs or reads a weight itself."""
    graph = fx.Graph()
    recorder = _Recorder(graph)
    try:
        # A patched block's own forward would run its plan.
        forward = getattr(module, "unpatched_class", type(module)).forward
        _, *parameters = inspect.signature(forward).parameters.values()
        required = [p.name for p in parameters if p.default is p.empty]
        inputs = [recorder.create_proxy("placeholder", name, (), {}) for name in required]
        settings = {"recorder": recorder, "training": training, "grad_checkpointing": False}
        graph.output(recorder.create_arg(forward(_stand_in(module, "", settings), *inputs)))
    except Exception:
        return None
    return graph
