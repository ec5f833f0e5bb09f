"""The hybrid dilated convolution (HDC) rule of Wang et al., 2018."""

import math
from collections.abc import Sequence


class GriddingWarning(UserWarning):
    """A cascade of dilated convolutions leaves holes in its receptive field."""


def gridding_report(rates: Sequence[int], kernel_size: int = 3) -> str | None:
    """Says why convolutions of these dilations, one after another, grid; None if they do not.

    With the rates in rising order, `M_n = r_n` and `M_i = max(|M_(i+1) - 2 r_i|, r_i)` is the
    largest distance between two pixels that layers i to n read. The rule asks for
    `M_2 <= kernel_size`, and for a first layer that fills those gaps.
    """
    if not rates or min(rates) < 1:
        raise ValueError(f"gridding_report: rates must be positive integers, got {tuple(rates)}")
    first, *later = sorted(rates)
    prefix = f"the dilation rates {tuple(rates)} cause gridding"
    if (factor := math.gcd(*rates)) > 1:
        return f"{prefix}: they share the factor {factor}"
    gap = later[-1] if later else 1
    for rate in reversed(later[:-1]):
        gap = max(abs(gap - 2 * rate), rate)
    if gap > kernel_size:
        return f"{prefix}: by the HDC rule M_2 = {gap}, above the kernel size {kernel_size}"
    if first > 1:
        return f"{prefix}: the smallest is {first}, and only rate 1 fills every gap"
    return None
