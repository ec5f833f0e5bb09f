"""The fused ops."""

from mbaops.ops.cap_concat import cap_concat
from mbaops.ops.carafe import carafe, carafe_from_logits
from mbaops.ops.depthwise import depthwise_conv2d
from mbaops.ops.mrb import mrb
from mbaops.ops.omrb import omrb
from mbaops.ops.upsample import upsample_argmax, upsample_cross_entropy

__all__ = [
    "cap_concat",
    "carafe",
    "carafe_from_logits",
    "depthwise_conv2d",
    "mrb",
    "omrb",
    "upsample_argmax",
    "upsample_cross_entropy",
]
