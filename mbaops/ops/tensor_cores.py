"""What the CUDA kernels may ask of a GPU's tensor cores."""

import re

import torch

from mbaops import native

_BUILT_FOR = [int(number) for number in re.findall(r"sm_(\d+)", native._C.cuda_architectures)]


def convolutions_use_tf32() -> bool:
    """torch's switch, whether set through ``cudnn.allow_tf32`` or through ``fp32_precision``."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def has_half_products(device_index: int) -> bool:
    """Whether this GPU runs code built for sm_80 or later, whose products take both half types."""
    major, minor = torch.cuda.get_device_capability(device_index)
    return any(80 <= built <= 10 * major + minor for built in _BUILT_FOR)


# What torch.compiler.assume_constant_result does, without its slow import of torch._dynamo.
for _query in (convolutions_use_tf32, has_half_products):
    _query.__dict__["_dynamo_marked_constant"] = True
