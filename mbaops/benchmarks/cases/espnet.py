"""Both ESPNets and their parts. At batch 1, frames per second are 1000 over the milliseconds."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from mbaops.benchmarks.case import Case, Workload
from mbaops.models.espnet import espnet, espnet_dbaspp
from mbaops.nn.dbaspp import DBASPP
from mbaops.nn.esp import ESP
from mbaops.nn.mpfa import MPFA
from mbaops.nn.prelu_layers import NormPReLU

_CLASSES = 21
_FRAMES = ((360, 480), (512, 1024), (1024, 2048))


def _workload(build: Callable[[], nn.Module], shape: tuple[int, ...]) -> Workload:
    module = build()
    x: Tensor = torch.randn(shape, requires_grad=shape[1] != 3)  # an image needs no gradient
    return Workload(module, module, [x])


def _case(family: str, build: Callable[[], nn.Module], *shape: int, **targets: float) -> Case:
    name = f"{family}{'-' if '/' in family else '/'}{'x'.join(map(str, shape))}"
    return Case(name, partial(_workload, build, shape), targets)


def _network(
    name: str, build: Callable[[int], nn.Module], *fast: float, train: float
) -> list[Case]:
    model, targets = partial(build, _CLASSES), zip(_FRAMES, fast, strict=True)
    frames = [_case(name, model, 1, 3, *size, forward=target) for size, target in targets]
    return [*frames, _case(name, model, 4, 3, 360, 480, train=train)]


CASES = [
    *_network("espnet", espnet, 1.8, 2, 2, train=2.8),
    *_network("espnet_dbaspp", espnet_dbaspp, 2, 2.4, 2, train=3.6),
    _case("esp/dense", partial(ESP, 128), 2, 128, 64, 128, forward=1, train=1),
    _case("esp/separable", partial(ESP, 128, separable=True), 2, 128, 64, 128, forward=1, train=1),
    _case("dbaspp", partial(DBASPP, 256), 2, 256, 64, 128, forward=1, train=1),
    _case("norm_prelu", partial(NormPReLU, 64), 4, 64, 90, 120, train=1),
    _case("mpfa", partial(MPFA, 2048), 1, 2048, 41, 41, forward=1.2),
    _case("mpfa", partial(MPFA, 2048), 2, 2048, 41, 41, train=1.2),
]
