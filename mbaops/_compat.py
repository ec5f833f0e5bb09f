"""Every private name of torch and timm that mbaops reads.

A release may drop any of them. Each function then gives the answer that keeps results right, which
at worst means running stock PyTorch.
"""

import copy
from collections.abc import Callable
from importlib import import_module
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


def keeps_layout(layer: Any) -> bool:
    """Whether this is torchvision's or timm's squeeze-and-excitation, which takes any layout."""
    name = type(layer).__module__.partition(".")[0], type(layer).__name__
    known = name in (("torchvision", "SqueezeExcitation"), ("timm", "SqueezeExcite"))
    return known and not is_hooked(layer)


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
