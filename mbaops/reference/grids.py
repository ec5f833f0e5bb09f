"""What DB-ASPP does with its pooled grids."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.activation import NONE, PRELU
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.narrow_conv import narrow_conv2d


def layers_of(parameters: Sequence[Tensor], count: int) -> list[tuple[Tensor, Epilogue]]:
    """Each grid's weight and epilogue, from the weights and then any biases and PReLU slopes."""
    layers: list[Any] = [[*parameters[i::count], None, None][:3] for i in range(count)]
    return [
        (weight, Epilogue(bias=bias, slope=slope, activation=NONE if slope is None else PRELU))
        for weight, bias, slope in layers
    ]


def grid_layers(grids: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """A 1x1 convolution of its own for each grid."""
    layers = zip(grids, layers_of(parameters, len(grids)), strict=True)
    return [narrow_conv2d(grid, weight, epilogue=epilogue) for grid, (weight, epilogue) in layers]


def join_grids(maps: Sequence[Tensor], grids: Sequence[Tensor], summed: bool) -> Tensor:
    """The concatenation, or the sum, of the maps and the grids resized to their size."""
    first = maps[0]
    resized = [F.interpolate(grid, first.shape[2:], mode="bilinear") for grid in grids]
    joined = sum(resized, first) if summed else torch.cat([*maps, *resized], 1)
    return joined.to(first.dtype)
