"""CARAFE on the maps of a detection neck."""

from functools import partial
from importlib.util import find_spec

import torch

from mbaops import ops, reference
from mbaops.benchmarks.case import Case, Workload


def _build(op: str, shape: tuple[int, int, int, int], k: int, s: int) -> Workload:
    n, _, h, w = shape
    x = torch.randn(shape, requires_grad=True)
    if op == "carafe":
        masks = torch.randn(n, k * k, h * s, w * s).softmax(1)
    else:
        masks = torch.randn(n, k * k * s * s, h, w)
    workload = Workload(
        partial(getattr(ops, op), kernel_size=k, scale_factor=s),
        partial(getattr(reference, op), kernel_size=k, scale_factor=s),
        [x, masks.requires_grad_()],
        flops=2 * x.numel() * (k * s) ** 2,
    )
    if op == "carafe" and torch.cuda.is_available() and find_spec("mmcv"):
        from mmcv.ops import carafe

        workload.gpu_peers["mmcv"] = lambda x, masks: carafe(x, masks, k, 1, s)
    return workload


def _case(op: str, shape: tuple[int, int, int, int], k: int, s: int, headline: bool) -> Case:
    name = f"{op}/{'x'.join(map(str, shape))}-k{k}-s{s}"
    targets = {"forward": 11.0, "train": 12.0} if headline else {"forward": 1.0, "train": 1.0}
    return Case(name, partial(_build, op, shape, k, s), targets, demo=not headline)


CASES = [
    _case("carafe", (2, 256, 50, 84), 5, 2, headline=True),
    _case("carafe", (1, 256, 13, 21), 5, 2, headline=False),
    _case("carafe_from_logits", (2, 256, 50, 84), 5, 2, headline=True),
]
