"""Modules built on the fused ops."""

from mbaops.nn.carafe import CARAFEPack
from mbaops.nn.dbaspp import DBASPP
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.esp import ESP

__all__ = ["DBASPP", "ESP", "CARAFEPack", "DepthwiseConv2d"]
