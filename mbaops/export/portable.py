"""Rewrites standard ONNX operators that one of the common runtimes rejects or gets wrong.

The rewrites keep the results, and apply to any network. Their tests run ONNX Runtime, OpenVINO
and OpenCV, and ONNX Runtime's preprocessing for quantisation.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import opset18

# The operators' annotations do not allow for Python's numbers, which they take as constants.
op: Any = opset18


def _floor_divide(x: Any, y: Any) -> Any:
    """Torch's own translation compares booleans, which OpenCV cannot."""
    if x.dtype.is_floating_point():
        return op.Floor(op.Div(x, y))
    return op.Div(op.Sub(x, op.Mod(x, y)), y)


def _size_remainder(size: Any, divisor: Any) -> Any:
    """The quantiser loses track of a size that goes through Mod."""

    def truncated(value: Any) -> Any:
        return op.Sub(value, op.Mul(op.Div(value, divisor), divisor))

    # Div rounds toward zero, but Python's `-height % 32` is not negative.
    return truncated(op.Add(truncated(size), divisor))


def _amax(x: Any, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """The quantiser cannot infer the shape that ReduceMax gives."""
    rank = len(x.shape)
    axes = sorted(axis % rank for axis in dim or range(rank))
    if (rank, axes) == (4, [2, 3]):
        x = op.GlobalMaxPool(x)
    else:
        for axis in axes:
            x = op.GatherElements(x, op.ArgMax(x, axis=axis), axis=axis)
    return x if keepdim else op.Squeeze(x, axes)


def _hardsigmoid(x: Any) -> Any:
    """OpenCV takes every product with a HardSigmoid for a HardSwish, even that of a gate."""
    return op.Clip(op.Add(op.Mul(x, 1 / 6), 0.5), 0.0, 1.0)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.floor_divide.default: _floor_divide,
    operator.mod: _size_remainder,
    torch.ops.aten.amax.default: _amax,
    torch.ops.aten.hardsigmoid.default: _hardsigmoid,
}


def pad_partial_windows(graph: Any) -> None:
    """Replaces `ceil_mode` by padding: OpenVINO pools a map smaller than the window to nothing."""
    for node in graph.node:
        found = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type not in ("AveragePool", "MaxPool") or not found["ceil_mode"].i:
            continue
        kernel, strides, pads = (found[name].ints for name in ("kernel_shape", "strides", "pads"))
        counts_padding = "count_include_pad" in found and found["count_include_pad"].i
        is_dilated = "dilations" in found and max(found["dilations"].ints) > 1
        if is_dilated or (counts_padding and any(pads)):
            continue
        for end, (side, stride) in enumerate(zip(kernel, strides, strict=True), len(kernel)):
            pads[end] = min(pads[end] + stride, side) - 1
        for name in found.keys() & {"ceil_mode", "count_include_pad"}:
            found[name].i = 0
