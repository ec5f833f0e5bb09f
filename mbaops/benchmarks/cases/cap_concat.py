"""CAP concatenation of MBA-ASPP's ten branches."""

import torch

from mbaops import ops, reference
from mbaops.benchmarks.case import Case, Workload


def _build() -> Workload:
    return Workload(
        lambda weights, *branches: ops.cap_concat(branches, weights),
        lambda weights, *branches: reference.cap_concat(branches, weights),
        [torch.randn(size, requires_grad=True) for size in [(10,), *[(8, 256, 33, 33)] * 10]],
    )


CASES = [Case("cap_concat/10x8x256x33x33", _build, {"forward": 1, "train": 1})]
