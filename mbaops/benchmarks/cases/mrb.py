"""The MRB and the OMRB, at MBA-ASPP's sizes and at GoogLeNet's."""

from functools import partial

import torch
from torch import nn

from mbaops.benchmarks.case import Case, Workload
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB


def _build(kind: type[nn.Module], shape: tuple[int, ...], *widths: int) -> Workload:
    block = kind(shape[1], *widths)
    return Workload(block, block, [torch.randn(shape, requires_grad=True)])


_NO_LOSS, _GAIN = {"forward": 1.0, "train": 1.0}, {"forward": 1.1, "train": 1.1}
CASES = [
    Case("mrb/2x256x33x33", partial(_build, MRB, (2, 256, 33, 33)), _GAIN),
    Case("mrb/1x64x128x256", partial(_build, MRB, (1, 64, 128, 256)), _NO_LOSS),
    Case("omrb/2x2560x33x33", partial(_build, OMRB, (2, 2560, 33, 33), 256), _GAIN),
    Case("omrb/16x256x16x16", partial(_build, OMRB, (16, 256, 16, 16)), _NO_LOSS),
]
