"""Whether a GPU's kernels may round float32 to TF32, as cuDNN's convolutions do by default."""

import torch
from torch import Tensor

from mbaops import _compat
from mbaops.selection.backend import on_cpu


@_compat.run_while_tracing
def convolutions_use_tf32() -> bool:
    """torch's switch, whether set through ``cudnn.allow_tf32`` or through ``fp32_precision``."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def uses_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not on_cpu(x) and convolutions_use_tf32()


def precision_traits(x: Tensor, weight: Tensor) -> tuple[str, ...]:
    """What selects code in a GPU's convolution of ``x``, besides the dtype of ``x``."""
    if on_cpu(x):
        return ()
    return ("half_weight",) if weight.dtype.itemsize == 2 else ("tf32",) * uses_tf32(x)
