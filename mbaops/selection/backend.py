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
_reasons_given: set[str] = set()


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
        _architectures[key], obstacle = native.probe(path, device_index)
        if obstacle:
            warnings.warn(f"mbaops runs stock PyTorch on this GPU: {obstacle}", stacklevel=1)
    return _architectures[key]


@_compat.run_while_tracing
def _say_once_why_off(device: str) -> None:
    reason = native.off_reasons.get(device)
    if reason and reason not in _reasons_given:
        _reasons_given.add(reason)
        place = "the CPU" if device == "cpu" else "this GPU"
        warnings.warn(f"mbaops runs stock PyTorch on {place}: {reason}", stacklevel=1)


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
    device = "cpu" if x.is_cpu else x.device.type
    backend = native.backends.get(device)
    if backend is None:
        _say_once_why_off(device)
        return None
    if backend.name == "cuda":
        index = -1 if x.is_cpu else x.device.index
        if not architecture_of(backend.path, backend.architecture, index):
            return None
    return backend if x.numel() > 0 else None


def on_cpu(x: Tensor) -> bool:
    """Whether one of the CPU libraries takes ``x``."""
    backend = backend_of(x)
    return backend is not None and backend.name != "cuda"
