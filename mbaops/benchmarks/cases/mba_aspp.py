"""MBA-ASPP on a ResNet-50's features, and the whole DeepLabV3+ around it."""

from functools import partial

import torch

from mbaops.benchmarks.case import Case, Workload
from mbaops.models import create_model
from mbaops.nn.aspp import ASPP, MBAASPP, Pyramid


def _pyramid(kind: type[ASPP | MBAASPP], batch: int) -> Workload:
    module: Pyramid = kind(2048)
    return Workload(module, module, [torch.randn(batch, 2048, 33, 33).relu().requires_grad_()])


def _network() -> Workload:
    model = create_model("deeplabv3plus_mba", 21)
    return Workload(model, model, [torch.randn(1, 3, 513, 513)])


CASES = [
    Case("mba_aspp/1x2048x33x33", partial(_pyramid, MBAASPP, 1), {"forward": 1.55}),
    Case("mba_aspp/2x2048x33x33", partial(_pyramid, MBAASPP, 2), {"train": 1.7}),
    Case("aspp/2x2048x33x33", partial(_pyramid, ASPP, 2), {"forward": 1.0, "train": 1.0}),
    Case("deeplabv3plus_mba/1x3x513x513", _network, {"forward": 1.3}),
]
