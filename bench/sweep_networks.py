"""Draws whole networks for the sweep, on images of the sizes that cameras and data sets have."""

import copy
from collections.abc import Callable
from functools import partial
from random import Random

import timm
import torch
from torchvision.models import get_model

import mbaops
from mbaops.benchmarks.case import Workload
from mbaops.benchmarks.patched import SingleOutput


def _smp(decoder: str, encoder: str) -> torch.nn.Module:
    from segmentation_models_pytorch import create_model  # slow, and the report does not need it

    return create_model(decoder, encoder, encoder_weights=None, classes=19)


# Each network's constructor, and about how many multiply-adds stock spends on a pixel. Light
# networks count for more, since memory limits them.
_Networks = dict[str, tuple[Callable[[], torch.nn.Module], float]]
_own = partial(mbaops.create_model, num_classes=19)
_OWN: _Networks = {
    "espnet": (partial(_own, "espnet"), 2e4),
    "espnet_dbaspp": (partial(_own, "espnet_dbaspp"), 3e4),
    **{
        f"{name} {backbone}": (partial(_own, name, backbone=backbone), cost)
        for name in ("deeplabv3plus", "deeplabv3plus_mba", "mpfanet")
        for backbone, cost in (("resnet18", 1.5e5), ("resnet50", 3e5))
    },
}
_PATCHED: _Networks = {
    **{
        f"smp {decoder} {encoder}": (partial(_smp, decoder, encoder), cost)
        for decoder, encoder, cost in (
            ("DeepLabV3Plus", "mobilenet_v2", 6e4),
            ("DeepLabV3Plus", "resnet34", 1.5e5),
            ("Unet", "efficientnet-b0", 1e5),
            ("Unet", "resnet18", 1e5),
            ("FPN", "tu-mobilenetv3_large_100", 6e4),
        )
    },
    **{
        f"torchvision {name}": (partial(get_model, name, weights_backbone=None), 5e4)
        for name in ("deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large")
    },
    **{
        f"timm {name}": (partial(timm.create_model, name), 5e4)
        for name in ("mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "convnext_atto")
    },
}
_SIZES = [(224, 224), (256, 256), (320, 320), (360, 480), (480, 640), (512, 512), (513, 513)]
_SIZES += [(512, 1024), (720, 1280), (1080, 1920), (1024, 2048)]
# Multiply-adds that a forward pass may take, in inference and in training.
_BUDGETS = {False: 8e10, True: 3.2e10}


def _draw(networks: _Networks, rng: Random, train: bool) -> tuple[str, Workload]:
    create, cost = networks[name := rng.choice(list(networks))]
    pixels, least_batch = _BUDGETS[train] / cost, 2 if train else 1
    height, width = rng.choice([(h, w) for h, w in _SIZES if least_batch * h * w <= pixels])
    batch = rng.choice(
        [b for b in (least_batch, least_batch, 4, 8) if b * height * width <= pixels]
    )
    if name.startswith("smp"):  # Its networks take only multiples of 32.
        height, width = height // 32 * 32, width // 32 * 32
    ours = stock = create()
    if networks is _PATCHED:
        stock = SingleOutput(stock)
        mbaops.patch(ours := copy.deepcopy(stock))
    x = torch.randn(batch, 3, height, width)
    return f"{name} {list(x.shape)}", Workload(ours, stock, [x])


#: Each family's draw, which takes the random source and whether the step trains.
NETWORKS = {"whole network": partial(_draw, _OWN), "whole patched": partial(_draw, _PATCHED)}
