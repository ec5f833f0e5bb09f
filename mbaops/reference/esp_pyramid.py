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


def esp_pyramid(
    x: Tensor,
    weights: Sequence[Tensor],
    depthwise: Sequence[Tensor] = (),
    residual: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """``epilogue(merge_arms(arms, residual))`` of five 3x3 arms, separable if ``depthwise``."""
    arms, channels = [], int(x.shape[1])
    for i, rate in enumerate(RATES):
        if depthwise:
            filtered = F.conv2d(x, depthwise[i].to(x.dtype), None, 1, rate, rate, channels)
            arms.append(F.conv2d(filtered, weights[i].to(x.dtype)))
        else:
            arms.append(F.conv2d(x, weights[i].to(x.dtype), None, 1, rate, rate))
    return norm_act(merge_arms(arms, residual), epilogue)
