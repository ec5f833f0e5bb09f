"""Class scores of a large image from overlapping tiles, without ever holding them all."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Tiles start on multiples of every network's stride where they can, so that all of them
# downsample on the same grid.
_ALIGNMENT = 32


def blended_tiles(
    score: Callable[[slice, slice], Tensor], height: int, width: int, tile: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields (rows, columns, scores) for regions that partition the image.

    `score(rows, columns)` returns a new tensor (classes, rows, columns) for a window of at most
    `tile` pixels a side. Neighbouring windows overlap by an eighth, where one fades linearly into
    the other. Between tiles only those overlaps are kept: one strip as wide as the image.
    """
    overlap = tile // 8
    strips_above: dict[int, Tensor] = {}
    for rows in _windows(height, tile, overlap):
        strip_left = None
        for columns in _windows(width, tile, overlap):
            scores = score(rows, columns)
            if strip_left is not None:
                _fade_in(scores, strip_left, dim=2)
            if columns.stop < width:
                scores, strip_left = _split_off(scores, overlap, dim=2)
            if rows.start > 0:
                _fade_in(scores, strips_above[columns.start], dim=1)
            if rows.stop < height:
                scores, strips_above[columns.start] = _split_off(scores, overlap, dim=1)
            yield (
                slice(rows.start, rows.start + scores.shape[1]),
                slice(columns.start, columns.start + scores.shape[2]),
                scores,
            )


def _windows(length: int, tile: int, overlap: int) -> list[slice]:
    """The fewest windows that cover `length`, of about equal size."""
    if length <= tile:
        return [slice(0, length)]
    span, longest_step = length - overlap, tile - overlap
    count = -(-span // longest_step)
    step = min(-(-span // (count * _ALIGNMENT)) * _ALIGNMENT, longest_step)
    return [slice(start, min(start + step + overlap, length)) for start in range(0, span, step)]


def _split_off(scores: Tensor, overlap: int, dim: int) -> tuple[Tensor, Tensor]:
    finished, strip = scores.split([scores.shape[dim] - overlap, overlap], dim)
    return finished, strip.clone()


def _fade_in(scores: Tensor, earlier: Tensor, dim: int) -> None:
    overlap = earlier.shape[dim]
    share = (torch.arange(overlap, 0, -1, dtype=scores.dtype, device=scores.device) - 0.5) / overlap
    scores.narrow(dim, 0, overlap).lerp_(earlier, share if dim == 2 else share[:, None])
