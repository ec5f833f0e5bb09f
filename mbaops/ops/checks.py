"""Argument checks. An error names the op, the argument, what was expected and what was received."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dispatch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LARGEST_INT = 2**31 - 1


def check_tensor(op: str, name: str, tensor: Any) -> None:
    """Requires a dense tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got a sparse or nested one")


def check_map(op: str, name: str, x: Any) -> None:
    """Requires a floating-point tensor of shape (N, C, H, W)."""
    check_tensor(op, name, x)
    if x.dim() != 4:
        raise ValueError(f"{op}: {name} must have shape (N, C, H, W), got {tuple(x.shape)}")
    if x.dtype not in FLOATS:
        raise TypeError(
            f"{op}: {name} must have dtype float32, float64, float16 or bfloat16, got {x.dtype}"
        )


def operand_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """The dtypes that a convolution takes beside ``x``: its own, or any that autocast will cast."""
    casts = x.dtype != torch.float64 and dispatch.autocast_is_on(x)
    return (torch.float32, torch.bfloat16, torch.float16) if casts else (x.dtype,)


def check_operand(
    op: str,
    name: str,
    tensor: Any,
    shape: Sequence[int | str],
    like: Tensor,
    dtypes: Sequence[torch.dtype] = (),
) -> None:
    """Requires ``shape``, the device of ``like``, and its dtype or else one of ``dtypes``.

    A string in ``shape`` names a size that may be anything.
    """
    check_tensor(op, name, tensor)
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for dim, wanted in enumerate(shape):
        fits = fits and (type(wanted) is str or sizes[dim] == wanted)
    if not fits:
        expected = ", ".join(str(wanted) for wanted in shape)
        raise ValueError(f"{op}: {name} must have shape ({expected}), got {tuple(sizes)}")
    dtypes = dtypes or (like.dtype,)
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{op}: {name} must have dtype {expected}, got {tensor.dtype}")
    if not (tensor.is_cpu and like.is_cpu) and tensor.device != like.device:
        raise ValueError(f"{op}: {name} must be on device {like.device}, got {tensor.device}")


def check_int(op: str, name: str, value: Any, least: int, most: int = LARGEST_INT) -> int:
    """Requires an integer in [least, most], and returns it."""
    if type(value) is not int and not isinstance(value, (torch.SymInt, Tensor)):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
        value = operator.index(value)
    if value < least or value > most:
        raise ValueError(f"{op}: {name} must be from {least} to {most}, got {value}")
    return value


def check_pair(op: str, name: str, value: Any, least: int) -> tuple[int, int]:
    """Requires one integer, or one each for height and width, and returns the two."""
    if not isinstance(value, (tuple, list)):
        value = check_int(op, name, value, least)
        return value, value
    if len(value) not in (1, 2):
        raise ValueError(f"{op}: {name} must be an integer or a pair of them, got {value!r}")
    return check_int(op, name, value[0], least), check_int(op, name, value[-1], least)


def check_parts(op: str, x: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Requires a map, or several that differ in their channels alone, and returns them.

    Autocast settles their dtype where they differ in that too.
    """
    parts: list[Any] = list(x) if isinstance(x, (list, tuple)) else [x]
    if not parts:
        raise ValueError(f"{op}: x must hold at least one map, got none")
    if len(parts) > 1 and len({getattr(part, "dtype", None) for part in parts}) > 1:
        parts = list(dispatch.autocast(*parts))
    first = parts[0]
    check_map(op, "x", first)
    for i in range(1, len(parts)):
        n, _, h, w = first.shape
        check_operand(op, f"x[{i}]", parts[i], (n, "C", h, w), first)
    return parts


def check_batch(op: str, shape: Sequence[int]) -> None:
    """Requires a map that has a variance."""
    if shape[0] * shape[2] * shape[3] == 1:
        raise ValueError(
            f"{op}: batch statistics need more than one value per channel, got shape {tuple(shape)}"
        )
