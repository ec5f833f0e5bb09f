"""What every op shares: the declaration of raw ops, and autocast."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

_library = torch.library.Library("mbaops", "FRAGMENT")


def epilogue_schema(prefix: str = "") -> str:
    """The part of a raw op's schema that takes `Epilogue.kernel_arguments()`."""
    tensors = (
        f"Tensor? {prefix}{name}" for name in ("mean", "variance", "weight", "bias", "slope")
    )
    return f"{', '.join(tensors)}, float {prefix}eps, int {prefix}activation"


EPILOGUE = epilogue_schema()


def define(
    schema: str,
    fake: Callable[..., Any],
    flops: Callable[..., int] | None = None,
    implementation: Callable[..., Any] | None = None,
) -> Any:
    """Declares a raw op, and returns a function that calls it. Raw ops have no autograd.

    ``fake`` returns empty outputs with the kernel's shapes and strides. ``flops`` gets the same
    arguments, with shapes in place of tensors, and ``out_shape``. Without an ``implementation`` in
    Python, the back ends implement the op with ``MBAOPS_KERNEL``.
    """
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    if implementation:
        _library.impl(name, implementation, "CPU")
    torch.library.register_fake(f"mbaops::{name}", fake, lib=_library)
    packet = getattr(torch.ops.mbaops, name)
    if flops:
        register_flop_formula(packet)(flops)
    op = packet.default

    def call(*arguments: Any) -> Any:
        try:
            return op(*arguments)
        except RuntimeError as error:
            _raise_allocators_error(error, arguments)
            raise

    return call


def _raise_allocators_error(error: RuntimeError, arguments: Sequence[Any]) -> None:
    """If a kernel could not allocate memory, raises what torch's own allocator raises.

    torch's C interface drops the exception, and callers catch it by type or by its words.
    """
    if found := re.search(r"could not allocate (\d+) bytes", str(error)):
        first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
        first.new_empty(min(int(found[1]), 2**62), dtype=torch.uint8)
        raise torch.OutOfMemoryError(str(error)) from None  # some memory has been freed since


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd records this call. If not, skipping ``Function.apply`` saves 10 µs."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cpu" if x.is_cpu else x.device.type
    on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if on else None


def autocast_is_on(x: Tensor) -> bool:
    return _autocast_dtype(x) is not None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a convolution of ``x`` runs, which is that of autocast if it is on."""
    dtype = _autocast_dtype(x)
    return x.dtype if dtype is None or x.dtype == torch.float64 else dtype


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Casts tensors as autocast casts a convolution's operands. Anything else passes through."""
    dtype = _autocast_dtype(tensors[0]) if isinstance(tensors[0], Tensor) else None
    if dtype is None:
        return tensors
    return tuple(
        t.to(dtype)
        if isinstance(t, Tensor) and t.is_floating_point() and t.dtype != torch.float64
        else t
        for t in tensors
    )


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels sum ``dtype``."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def new_map(like: Tensor, shape: Sequence[int], nhwc: bool, wanted: bool = True) -> Tensor:
    """The output of a fake kernel. One that is not ``wanted`` has no elements, as in C++."""
    if not wanted:
        return like.new_empty(0)
    layout = torch.channels_last if nhwc else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
