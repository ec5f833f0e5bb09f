"""Modules built on the fused ops."""

from mbaops.nn.aspp import ASPP, MASPP, MBAASPP
from mbaops.nn.cap import CAPConcat, CAPSchedule
from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.dbaspp import DBASPP
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.esp import ESP
from mbaops.nn.gridding import GriddingWarning
from mbaops.nn.loss import UpsampleCrossEntropy
from mbaops.nn.mpfa import MPFA
from mbaops.nn.mrb import MRB
from mbaops.nn.omrb import OMRB

__all__ = [
    "ASPP",
    "DBASPP",
    "ESP",
    "MASPP",
    "MBAASPP",
    "MPFA",
    "MRB",
    "OMRB",
    "CAPConcat",
    "CAPSchedule",
    "CARAFEPack",
    "DepthwiseConv2d",
    "GriddingWarning",
    "UpsampleCrossEntropy",
]
