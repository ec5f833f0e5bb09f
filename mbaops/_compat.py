"""Every private name of torch and timm that mbaops reads.

A release may drop any of them. Each function then gives the answer that keeps results right, which
at worst means running stock PyTorch.
"""

import copy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The methods through which `nn.Conv2d` computes its result.
CONV_METHODS = ("forward", "_conv_forward")

_GLOBAL_HOOKS = [
    getattr(torch_module, f"_global_{kind}_hooks", True)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_functorch_is_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_jit_is_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
_is_legacy_batched = getattr(
    getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", lambda tensor: True
)


def is_exporting() -> bool:
    """``torch.compiler.is_exporting()``, which torch 2.11 takes to be true in any compilation."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_transforming() -> bool:
    """Whether ``torch.jit.trace``, ``torch.func`` or forward-mode differentiation is at work."""
    dual_level = getattr(forward_ad, "_current_level", 0)
    return bool(_jit_is_tracing() or _functorch_is_active() or dual_level >= 0)


def is_batched(grad: Tensor) -> bool:
    """Whether ``grad`` stands for several gradients, as under ``is_grads_batched`` or ``vmap``."""
    return bool(_is_legacy_batched(grad) or _functorch_is_active())


def is_hooked(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than run its class's ``forward``."""
    state = module.__dict__  # several times faster than a module's attributes
    try:
        return bool(
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "forward" in state
            or any(_GLOBAL_HOOKS)
        )
    except KeyError:
        return True


def children_of(module: nn.Module) -> dict[str, Any]:
    """The children by name, with one that is shared under each of its names."""
    if (children := module.__dict__.get("_modules")) is not None:
        return children
    found = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in found if name and "." not in name}


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy, even of pruned or weight-normed layers, which ``copy.deepcopy`` refuses."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})


def parameters_of(layer: nn.Module) -> tuple[Any, Any]:
    """``layer.weight, layer.bias``, without the cost of ``nn.Module.__getattr__``."""
    try:
        parameters = layer.__dict__["_parameters"]
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def own_parameters(module: nn.Module) -> list[Tensor]:
    """A faster ``module.parameters(recurse=False)`` that also works in DataParallel's replicas."""
    state = module.__dict__
    found = state.get("_parameters") or state.get("_former_parameters")
    return list(found.values() if found else module.parameters(recurse=False))


def statistics_of(norm: nn.Module) -> tuple[Any, Any]:
    """``norm.running_mean, norm.running_var``, without the cost of ``nn.Module.__getattr__``."""
    try:
        buffers = norm.__dict__["_buffers"]
        return buffers["running_mean"], buffers["running_var"]
    except KeyError:
        return norm.running_mean, norm.running_var


def is_norm_act(cls: type) -> bool:
    """Whether this is a BatchNorm of timm's that ends by calling its children `drop` and `act`."""
    return cls.__name__ in ("BatchNormAct2d", "SyncBatchNormAct") and cls.__module__.startswith(
        "timm."
    )


def _name_of(layer: Any) -> tuple[str, str]:
    return type(layer).__module__.partition(".")[0], type(layer).__name__


def pads_itself(layer: Any) -> bool:
    """Whether this is timm's or smp's convolution with TensorFlow's "same" padding."""
    known = ("timm", "Conv2dSame"), ("segmentation_models_pytorch", "Conv2dStaticSamePadding")
    return type(layer).__name__ != "Conv2d" and _name_of(layer) in known


def drops_paths(layer: Any) -> bool:
    """Whether this is timm's or torchvision's stochastic depth, which evaluation skips."""
    return _name_of(layer) in (("timm", "DropPath"), ("torchvision", "StochasticDepth"))


def excitation_layers(layer: Any) -> list[Any] | None:
    """What torchvision's or timm's squeeze-and-excitation calls on the mean. None for any other."""
    if _name_of(layer) == ("timm", "SqueezeExcite"):
        names = "conv_reduce", "act1", "conv_expand", "gate"
    elif _name_of(layer) == ("torchvision", "SqueezeExcitation"):
        names, pool = ("fc1", "activation", "fc2", "scale_activation"), layer.avgpool
        if (
            _name_of(pool) != ("torch", "AdaptiveAvgPool2d")
            or pool.output_size != 1
            or is_hooked(pool)
        ):
            return None
    else:
        return None
    children = children_of(layer)
    whole = all([children.get(name) is not None for name in names]) and not is_hooked(layer)
    return [children[name] for name in names] if whole else None


def mbconv_layers(block: Any) -> tuple[list[Any], list[Any], list[Any], bool] | None:
    """The layers of smp's MBConvBlock before, in and after its squeeze-and-excitation, and whether
    it adds its input."""
    try:
        first = [block._expand_conv, block._bn0, block._swish] if block._has_expansion else []
        first += [block._depthwise_conv, block._bn1, block._swish]
        gate = [block._se_reduce, block._swish, block._se_expand] if block._has_se else []
        return first, gate, [block._project_conv, block._bn2], block._has_drop_connect
    except AttributeError:
        return None


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """The module's attributes and children, and the dicts of whichever tensors it has."""
    state = module.__dict__
    return [state, children_of(module), *filter(None, map(state.get, ("_parameters", "_buffers")))]


def stamps_of(tensors: list[Tensor]) -> object:
    """A value that changes when one of the tensors is written or moved; see `version_of`."""
    try:
        return list(map(Tensor.data_ptr, tensors)), list(map(attrgetter("_version"), tensors))
    except (AttributeError, RuntimeError):
        return object()


_DispatchMode: Any = getattr(
    sys.modules.get("torch.utils._python_dispatch"), "TorchDispatchMode", nullcontext
)


class OperatorWatch(_DispatchMode):
    """In this context, ``watch(op, arguments, options)`` is called in place of each operator.

    If torch has no such mode, nothing is watched.
    """

    def __init__(self, watch: Callable[..., Any]) -> None:
        super().__init__()
        self.watch = watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch(op, args, kwargs or {})


def version_of(tensor: Tensor) -> object:
    """A value that changes when ``tensor`` is written, or at each call if that is not tracked."""
    return object() if tensor.is_inference() else getattr(tensor, "_version", object())


def for_each(method: str, tensors: list[Tensor], *arguments: Any, **options: Any) -> None:
    """Calls an in-place method on each tensor, in one launch on a GPU.

    An argument that is a list holds a value for each tensor.
    """
    if fused := getattr(torch, f"_foreach_{method}", None):
        fused(tensors, *arguments, **options)
        return
    for i, tensor in enumerate(tensors):
        getattr(tensor, method)(*(a[i] if isinstance(a, list) else a for a in arguments), **options)


def has_symbolic_size(x: Tensor) -> bool:
    """Whether ``torch.compile`` is tracing ``x`` for more than one size."""
    try:
        from torch.fx.experimental.symbolic_shapes import has_static_value
    except ImportError:
        return True
    return not all([has_static_value(size) for size in x.shape])


def as_constant(size: int) -> int:
    """``size`` as a plain integer. ``torch.compile`` then traces the graph for this value alone."""
    if not torch.compiler.is_compiling():
        return int(size)
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return cast(int, guard_scalar(size))


def inductor_freezing(enabled: bool) -> Callable[[_Function], _Function]:
    """A decorator under which ``torch.compile`` treats weights as constants."""
    try:
        return import_module("torch._inductor.config").patch(freezing=enabled)
    except (ImportError, AttributeError):
        return lambda function: function


def mark_static_address(x: Tensor) -> None:
    """Tells ``torch.compile`` that every call will pass this same memory."""
    getattr(import_module("torch._dynamo"), "mark_static_address", lambda x: None)(x)


def keep_gpu_busy(cycles: int) -> None:
    """Queues a kernel that only waits."""
    getattr(torch.cuda, "_sleep", lambda cycles: None)(cycles)


def onednn_has(dtype: torch.dtype) -> bool:
    """Whether oneDNN has convolutions in this half type on this processor."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, name, bool)())


def has_bfloat16_instructions() -> bool:
    """Whether the processor has AVX-512's instructions for bfloat16."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def run_while_tracing(function: _Function) -> _Function:
    """Has ``torch.compile`` call the function once, as it traces, and keep the result.

    This is ``torch.compiler.assume_constant_result`` without its slow import of the compiler. If
    the mark loses its meaning, the compiler traces the function like any other.
    """
    function.__dict__["_dynamo_marked_constant"] = True
    return function
