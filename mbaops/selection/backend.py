"""Which library of kernels, if any, takes a tensor.

Code elsewhere asks for the back end and never for the tensor's device. The CUDA emulator runs on
CPU tensors, and this is what makes it take a GPU's branches.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mbaops import _compat, native

_reference_depth = 0


@contextmanager
def use_reference() -> Iterator[None]:
    """Makes every op and module take its stock-PyTorch path, in all threads."""
    global _reference_depth
    _reference_depth += 1
    try:
        yield
    finally:
        _reference_depth -= 1


def backend_of(x: Tensor) -> native.Backend | None:
    """The back end whose kernels may run on ``x``, or None where the reference has to.

    The reference takes empty tensors, devices without kernels, exports, ``torch.func`` transforms
    and forward-mode derivatives.
    """
    if _reference_depth:
        return None
    compiling = torch.compiler.is_compiling()
    if _compat.is_exporting() if compiling else _compat.is_transforming():
        return None
    backend = native.backends.get("cpu" if x.is_cpu else x.device.type)
    if backend is None and x.is_cuda and not compiling:
        reason = native.cuda_off_reason
        warnings.warn(f"mbaops runs stock PyTorch on this GPU ({reason})", stacklevel=1)
    return backend if x.numel() > 0 else None


def on_cpu(x: Tensor) -> bool:
    """Whether one of the CPU libraries takes ``x``."""
    backend = backend_of(x)
    return backend is not None and backend.name != "cuda"
