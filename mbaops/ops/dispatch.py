"""What every op shares: its raw schema, the choice of kernel or reference, and autocast."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from mbaops import native
from mbaops.reference.exporting import is_exporting

_library = torch.library.Library("mbaops", "FRAGMENT")
_reference_depth = 0


def define(schema: str, fake: Callable[..., Any], flops: Callable[..., int] | None = None) -> Any:
    """Declares a raw op that ``MBAOPS_KERNEL`` implements, and returns it.

    ``fake`` returns empty outputs with the kernel's shapes and strides. ``flops`` gets the same
    arguments, with shapes in place of tensors, and ``out_shape``. Raw ops have no autograd.
    """
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.register_fake(f"mbaops::{name}", fake, lib=_library)
    packet = getattr(torch.ops.mbaops, name)
    if flops:
        register_flop_formula(packet)(flops)
    return packet.default


@contextmanager
def use_reference() -> Iterator[None]:
    """Makes every op and module take its stock-PyTorch path, in all threads."""
    global _reference_depth
    _reference_depth += 1
    try:
        yield
    finally:
        _reference_depth -= 1


def runs_native(kernel: str, x: Tensor) -> bool:
    """Whether the raw op named ``kernel`` should run on ``x``, and not the reference.

    The reference takes empty tensors, devices without the kernel, exports, ``torch.func``
    transforms and forward-mode derivatives.
    """
    if _reference_depth or is_exporting():
        return False
    device = "cpu" if x.is_cpu else x.device.type
    if not torch.compiler.is_compiling():
        if (
            torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        ):
            return False
        if device == "cuda" and native.cuda_off_reason:
            reason = native.cuda_off_reason
            warnings.warn(f"mbaops runs stock PyTorch on this GPU ({reason})", stacklevel=1)
    return kernel in native.kernels.get(device, ()) and x.numel() > 0


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd records this call. If not, skipping ``Function.apply`` saves 10 µs."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Casts tensors as autocast casts a convolution's operands. Anything else passes through."""
    first = tensors[0]
    if not isinstance(first, Tensor) or first.is_meta:
        return tensors
    device = "cpu" if first.is_cpu else first.device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype)
        if isinstance(t, Tensor) and t.is_floating_point() and t.dtype != torch.float64
        else t
        for t in tensors
    )


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels sum ``dtype``."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are closer in memory than columns, in a dense map or a view of one."""
    strides = x.stride()
    return bool(strides[1] > 0 and strides[1] < strides[3])


def new_map(like: Tensor, shape: Sequence[int], channels_last: bool, wanted: bool = True) -> Tensor:
    """For fake kernels: what ``Call::output_if`` allocates."""
    if not wanted:
        return like.new_empty(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def reference_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of ``reference(*inputs)``, themselves differentiable.

    A backward pass returns these where ``torch.is_grad_enabled()``, that is under ``create_graph``.
    """
    # Views keep the gradients apart where one input is also, or is computed from, another.
    inputs = [t if t is None else t.view_as(t) for t in inputs]
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    out = reference(*inputs)
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True, allow_unused=True))
    return tuple(next(found) if t is not None and t.requires_grad else None for t in inputs)
