"""A training step of other libraries' models, patched."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn

from mbaops.benchmarks.case import Case, Workload
from mbaops.benchmarks.patched import SingleOutput
from mbaops.patching import patch

_SMP = "segmentation_models_pytorch"


def _smp(encoder: str) -> nn.Module:
    return import_module(_SMP).DeepLabV3Plus(encoder, encoder_weights=None, classes=21)


def _torchvision(name: str) -> nn.Module:
    return import_module("torchvision.models").get_model(name, weights_backbone=None)


def _timm(name: str) -> nn.Module:
    return import_module("timm").create_model(name)


def _build(create: Callable[[str], nn.Module], name: str, shape: tuple[int, ...]) -> Workload:
    stock = SingleOutput(create(name))
    ours = copy.deepcopy(stock)
    patch(ours)
    return Workload(ours, stock, [torch.randn(shape)])


_SCENES, _PHOTOS = (4, 3, 256, 256), (8, 3, 224, 224)
_MODELS = [
    ("smp_mobilenet_v2", _SMP, _smp, "mobilenet_v2", _SCENES, 1.5),
    ("smp_resnet34", _SMP, _smp, "resnet34", _SCENES, 1),
    (
        "deeplabv3_mobilenet_v3",
        "torchvision",
        _torchvision,
        "deeplabv3_mobilenet_v3_large",
        _SCENES,
        1,
    ),
    ("lraspp_mobilenet_v3", "torchvision", _torchvision, "lraspp_mobilenet_v3_large", _SCENES, 1),
    ("mobilenetv2", "timm", _timm, "mobilenetv2_100", _PHOTOS, 1),
    ("efficientnet_b0", "timm", _timm, "efficientnet_b0", _PHOTOS, 1),
    ("convnext_tiny", "timm", _timm, "convnext_tiny", (2, 3, 224, 224), 1),
]

CASES = [
    Case(f"patch/{label}", partial(_build, create, name, shape), {"train": target})
    for label, library, create, name, shape, target in _MODELS
    if find_spec(library)
]
