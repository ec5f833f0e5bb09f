"""CARAFE in stock PyTorch, as a sum of shifted maps: several times faster than ``unfold``."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops._compat import is_exporting


def carafe(
    x: Tensor, masks: Tensor, kernel_size: int, groups: int = 1, scale_factor: int = 2
) -> Tensor:
    """Each output pixel is its mask's weighted sum of the window around its source pixel."""
    if is_exporting():
        return _carafe_in_four_dimensions(x, masks, kernel_size, groups, scale_factor)
    n, c, h, w = x.shape
    k, s = kernel_size, scale_factor
    wide = torch.promote_types(x.dtype, torch.float32)
    padded = F.pad(x.to(wide), (k // 2,) * 4).unflatten(1, (groups, c // groups))
    taps = masks.to(wide).reshape(n, groups, k * k, 1, h, s, w, s).unbind(2)
    out = taps[0] * padded[..., :h, None, :w, None]
    for tap in range(1, k * k):
        i, j = divmod(tap, k)
        out = out + taps[tap] * padded[..., i : i + h, None, j : j + w, None]
    return out.reshape(n, c, h * s, w * s).to(x.dtype)


def carafe_from_logits(
    x: Tensor, logits: Tensor, kernel_size: int, groups: int = 1, scale_factor: int = 2
) -> Tensor:
    """``carafe`` with masks made by a pixel shuffle and a softmax over each window."""
    (n, _, h, w), s = logits.shape, scale_factor
    # pixel_shuffle's backward pass fails on an empty batch.
    shuffled = logits if n == 0 else F.pixel_shuffle(logits, s)
    shuffled = shuffled.reshape(n, groups, kernel_size**2, h * s, w * s)
    masks = shuffled.softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32))
    return carafe(x, masks.flatten(1, 2), kernel_size, groups, scale_factor)


def _carafe_in_four_dimensions(x: Tensor, masks: Tensor, k: int, groups: int, s: int) -> Tensor:
    """Enlarges the input first, since OpenVINO gets a broadcast over seven dimensions wrong."""
    size = [side + (k - 1) * s for side in masks.shape[2:]]
    enlarged = F.interpolate(F.pad(x, (k // 2,) * 4), size, mode="nearest")
    shifts = [slice(i * s, (i + 1 - k) * s or None) for i in range(k)]
    sums = []
    for part, taps in zip(enlarged.chunk(groups, 1), masks.chunk(groups, 1), strict=True):
        bands = [part[:, :, rows] for rows in shifts]
        windows = [band[..., columns] for band in bands for columns in shifts]
        terms = [window * taps[:, tap : tap + 1] for tap, window in enumerate(windows)]
        sums.append(sum(terms[1:], terms[0]))
    return torch.cat(sums, 1).to(x.dtype)
