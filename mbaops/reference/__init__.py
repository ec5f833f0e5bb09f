"""Each op's definition in stock PyTorch: the tests' oracle and the export lowering."""

from mbaops.reference.cap_concat import cap_concat
from mbaops.reference.carafe import carafe, carafe_from_logits
from mbaops.reference.depthwise import depthwise_conv2d
from mbaops.reference.mrb import mrb
from mbaops.reference.omrb import omrb
from mbaops.reference.upsample import upsample_argmax, upsample_cross_entropy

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
