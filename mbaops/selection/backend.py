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
_architectures: dict[tuple[str, int, int], int] = {}


@contextmanager
def use_reference() -> Iterator[None]:
    """Makes every op and module take its stock-PyTorch path, in all threads."""
    global _reference_depth
    _reference_depth += 1
    try:
        yield
    finally:
        _reference_depth -= 1


@_compat.run_while_tracing
def architecture_of(path: str, imitated: int, device_index: int) -> int:
    """The architecture of the code that a GPU runs, or 0, with one warning, if it can run none."""
    key = path, imitated, device_index
    if key not in _architectures:
        found = native.probe(path, device_index) if path else (0, native.cuda_off_reason)
        _architectures[key], obstacle = found
        if obstacle:
            warnings.warn(f"mbaops runs stock PyTorch on this GPU: {obstacle}", stacklevel=1)
    return _architectures[key]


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
    if x.is_cuda or (backend is not None and backend.name == "cuda"):
        path, imitated = ("", 0) if backend is None else (backend.path, backend.architecture)
        if not architecture_of(path, imitated, -1 if x.is_cpu else x.device.index):
            return None
    return backend if x.numel() > 0 else None


def on_cpu(x: Tensor) -> bool:
    """Whether one of the CPU libraries takes ``x``."""
    backend = backend_of(x)
    return backend is not None and backend.name != "cuda"
