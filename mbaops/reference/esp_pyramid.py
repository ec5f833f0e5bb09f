"""The pyramid of an ESP block."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.norm_act import norm_act

RATES = (1, 2, 4, 8, 16)


def merge_arms(arms: Sequence[Tensor], residual: Tensor | None) -> Tensor:
    """The first arm beside the running sums of the others, plus the residual."""
    merged = torch.cat([arms[0], *accumulate(arms[1:])], 1)
    return merged if residual is None else merged + residual


def arm(x: Tensor, i: int, weights: Sequence[Tensor], depthwise: Sequence[Tensor]) -> Tensor:
    """Arm number ``i``: a dilated 3x3, or if there are ``depthwise`` weights, that and a 1x1."""
    rate = RATES[i]
    if not depthwise:
        return F.conv2d(x, weights[i].to(x.dtype), None, 1, rate, rate)
    filtered = F.conv2d(x, depthwise[i].to(x.dtype), None, 1, rate, rate, int(x.shape[1]))
    return F.conv2d(filtered, weights[i].to(x.dtype))


def esp_pyramid(
    x: Tensor,
    weights: Sequence[Tensor],
    depthwise: Sequence[Tensor] = (),
    residual: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """``epilogue(merge_arms(arms, residual))`` of five 3x3 arms, separable if ``depthwise``."""
    arms = [arm(x, i, weights, depthwise) for i in range(len(RATES))]
    return norm_act(merge_arms(arms, residual), epilogue)
