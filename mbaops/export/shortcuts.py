"""Replacements for ONNX nodes that compute the same values sooner, in any network."""

from typing import Any

import numpy as np

from mbaops.export.nodes import Nodes, Rule, attributes_of

# Winograd's algorithm evaluates polynomials at these points, and at infinity. They lie closer to 1
# than the usual ones, which makes the rounding errors smaller.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)


def rules_for(precision: str, use_winograd: bool) -> list[tuple[str, Rule]]:
    """Each rule with its type of node. No file keeps PRelu, which OpenCV refuses in float16."""
    rules = [
        (True, "Conv", inner_taps),
        (use_winograd, "Conv", winograd),
        (precision != "float32", "PRelu", prelu_by_maximum),
        (True, "PRelu", prelu_by_relus),
    ]
    return [(op_type, rule) for applies, op_type, rule in rules if applies]


def prelu_by_relus(nodes: Nodes, node: Any) -> None:
    """ONNX Runtime's own PRelu is slower than these five nodes, and OpenVINO joins them again."""
    x, slope = node.input
    if (values := nodes.array(slope)) is not None:
        negative = nodes.add("Mul", nodes.add("Relu", nodes.add("Neg", x)), -values)
        nodes.add("Add", nodes.add("Relu", x), negative)


def prelu_by_maximum(nodes: Nodes, node: Any) -> None:
    """Two nodes are faster still, except in OpenVINO. They need slopes of at most 1."""
    x, slope = node.input
    if (values := nodes.array(slope)) is not None and values.max() <= 1:
        nodes.add("Max", x, nodes.add("Mul", x, slope))


def _same_3x3(nodes: Nodes, node: Any) -> tuple[np.ndarray, list[int], list[int]] | None:
    """The weight, the map's size and the dilations of a 3x3 convolution that keeps a fixed size."""
    found, size = attributes_of(node), nodes.fixed_size(node.input[0])
    dilations = found.get("dilations", [1, 1])
    if not size or found.get("pads") != 2 * dilations or max(found.get("strides", [1])) > 1:
        return None
    weight = nodes.array(node.input[1])
    return None if weight is None or weight.shape[2:] != (3, 3) else (weight, size, dilations)


def inner_taps(nodes: Nodes, node: Any) -> None:
    """Drops a filter's outer rows or columns where its dilation puts them in the padding."""
    if not (conv := _same_3x3(nodes, node)):
        return
    weight, size, dilations = conv
    pads = [rate if rate < side else 0 for rate, side in zip(dilations, size, strict=True)]
    if not all(pads):
        rows, columns = (slice(3) if pad else slice(1, 2) for pad in pads)
        inputs = node.input[0], weight[:, :, rows, columns], *node.input[2:]
        group = attributes_of(node).get("group", 1)
        nodes.add("Conv", *inputs, pads=2 * pads, dilations=[max(p, 1) for p in pads], group=group)


def winograd(nodes: Nodes, node: Any) -> None:
    """Winograd's F(4x4, 3x3), which takes 36 products for a tile where a convolution takes 144.

    The runtime transforms the filter as it loads the file, so the file does not grow.
    """
    if attributes_of(node).get("group", 1) > 1 or not (conv := _same_3x3(nodes, node)):
        return
    weight, (height, width), dilations = conv
    (outs, ins), area, add = weight.shape[:2], height * width, nodes.add
    rows, columns = map(_tile_pixels, (height, width), dilations)
    tiles = rows.shape[1] * columns.shape[1]
    # For each pair of channels, in multiplications: the products with the transforms of their
    # inputs and outputs, and reading 36 weights from memory. The figures are ONNX Runtime's.
    if 36 * tiles * (1 + 110 / ins + 110 / outs) + 1300 > 0.8 * 9 * area:
        return
    # Padding reads a pixel of zeros that follows the map's own.
    pixels = np.pad(np.arange(area).reshape(height, width), (0, 1), constant_values=area)
    read = pixels[rows.T[:, None, :, None], columns.T[None, :, None, :]]
    written = np.argsort(read[..., 1:5, 1:5], axis=None)[:area].reshape(height, width)
    of_input, of_filter, of_output = _transforms()

    taps = add("Reshape", add("Transpose", node.input[1], perm=[2, 3, 0, 1]), [9, -1])
    filters = add("Reshape", add("MatMul", of_filter, taps), [36 * outs, ins, 1, 1])
    x = add("Reshape", add("Transpose", node.input[0], perm=[0, 2, 3, 1]), [0, area, ins])
    x = add("Gather", add("Pad", x, [0, 0, 0, 0, 1, 0]), read.reshape(tiles, 36), axis=1)
    x = add("Reshape", add("MatMul", of_input, x), [0, 1, tiles, 36 * ins])
    # As a convolution, the products have their weights packed once, and not at each call.
    y = add("Conv", add("Transpose", x, perm=[0, 3, 1, 2]), filters, group=36, kernel_shape=[1, 1])
    y = add("Reshape", add("Transpose", y, perm=[0, 2, 3, 1]), [0, tiles, 36, outs])
    y = add("Reshape", add("MatMul", of_output, y), [0, 16 * tiles, outs])
    y = add("Gather", y, written, axis=1)
    add("Transpose", add("Add", y, node.input[2]) if any(node.input[2:]) else y, perm=[0, 3, 1, 2])


def _tile_pixels(side: int, dilation: int) -> np.ndarray:
    """Along one axis, the (6, tiles) positions that tiles read. Those in the padding are `side`."""
    starts = np.flatnonzero(np.arange(side) // dilation % 4 == 0)
    positions = starts + dilation * np.arange(-1, 5)[:, None]
    return np.where(positions < 0, side, positions.clip(max=side))


def _transforms() -> list[np.ndarray]:
    """The matrices for a flattened tile of the input, a filter and a tile of products."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    along_one_axis = np.linalg.inv(powers(6)).T, powers(3), powers(4).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in along_one_axis]
