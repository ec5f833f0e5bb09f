"""Other libraries' models: patched for a training step, and frozen for inference."""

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


def _smp(name: str) -> nn.Module:
    decoder, encoder = name.split()
    return getattr(import_module(_SMP), decoder)(encoder, encoder_weights=None, classes=21)


def _torchvision(name: str) -> nn.Module:
    return import_module("torchvision.models").get_model(name, weights_backbone=None)


def _timm(name: str) -> nn.Module:
    return import_module("timm").create_model(name)


def _build(create: Callable[[str], nn.Module], name: str, shape: tuple[int, ...]) -> Workload:
    stock = SingleOutput(create(name))
    ours = copy.deepcopy(stock)
    patch(ours)
    return Workload(ours, stock, [torch.randn(shape)])


_CREATORS = {_SMP: _smp, "torchvision": _torchvision, "timm": _timm}
_SCENES, _PHOTOS = (4, 3, 256, 256), (8, 3, 224, 224)
_SCENE, _PHOTO = (1, 3, 512, 512), (1, 3, 224, 224)
_BOTH, _INFERENCE = {"forward": 1.3, "train": 1}, {"forward": 1.3}
_NOT_MOBILE = {"forward": 1.0, "train": 1}
_MODELS = [
    ("smp_mobilenet_v2", _SMP, "DeepLabV3Plus mobilenet_v2", _SCENES, {**_BOTH, "train": 2.1}),
    ("smp_resnet34", _SMP, "DeepLabV3Plus resnet34", _SCENES, _NOT_MOBILE),
    ("deeplabv3_mobilenet_v3", "torchvision", "deeplabv3_mobilenet_v3_large", _SCENES, _BOTH),
    ("lraspp_mobilenet_v3", "torchvision", "lraspp_mobilenet_v3_large", _SCENES, _BOTH),
    ("mobilenetv2", "timm", "mobilenetv2_100", _PHOTOS, _BOTH),
    ("efficientnet_b0", "timm", "efficientnet_b0", _PHOTOS, _BOTH),
    ("convnext_tiny", "timm", "convnext_tiny", (2, 3, 224, 224), _NOT_MOBILE),
    ("mobilenetv3_one_image", "timm", "mobilenetv3_large_100", _PHOTO, _INFERENCE),
    ("smp_unet_efficientnet_b0", _SMP, "Unet efficientnet-b0", _SCENE, _INFERENCE),
    ("smp_fpn_mobilenet_v3", _SMP, "FPN tu-mobilenetv3_large_100", _SCENE, _INFERENCE),
]

CASES = [
    Case(f"patch/{label}", partial(_build, _CREATORS[library], name, shape), targets)
    for label, library, name, shape, targets in _MODELS
    if find_spec(library)
]
