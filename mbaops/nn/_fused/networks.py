"""Two choices that belong to whole networks: the layout of a trunk, and ESPNet's image pyramid."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbaops._compat import is_exporting
from mbaops.ops import dispatch
from mbaops.ops.depthwise import depthwise_conv2d
from mbaops.ops.layout import to_nchw, to_nhwc
from mbaops.selection.backend import backend_of, on_cpu
from mbaops.selection.choice import Candidate, Choice

_TRUNK = Choice(
    "trunk", lambda trunk, x: trunk(x), nhwc=Candidate(lambda trunk, x: trunk(to_nhwc(x)))
)


def run_trunk(trunk: Any, x: Tensor) -> Any:
    """``trunk(x)``, in the layout that is faster for its convolutions."""
    if x.dim() != 4:
        return trunk(x)
    return _TRUNK.pick(x, torch.is_grad_enabled(), dtype=dispatch.compute_dtype(x))(trunk, x)


def prepare_image(x: Tensor) -> Tensor:
    """The image in NCHW. On a GPU, autocast then casts it once in place of once for each size."""
    if backend_of(x) and not on_cpu(x) and (dtype := dispatch.compute_dtype(x)) != x.dtype:
        return x.to(dtype, memory_format=torch.contiguous_format)
    return to_nchw(x)


def _halve_by_convolution(image: Tensor) -> Tensor:
    weight = image.new_full((image.shape[1], 1, 3, 3), 1 / 9)
    return depthwise_conv2d(image, weight, stride=2, padding=1)


_HALVE = Choice(
    "image_pyramid",
    lambda image: F.avg_pool2d(image, 3, stride=2, padding=1),
    depthwise=Candidate(_halve_by_convolution),
)


def halve(image: Tensor) -> Tensor:
    """A 3x3 average at stride 2 that counts the padding."""
    # In torch 2.11, exported pooling holds only for sizes of the example's parity.
    if is_exporting() and torch.SymInt in map(type, image.shape[2:]):
        return _halve_by_convolution(image)
    return _HALVE.pick(image, dispatch.needs_grad(image))(image)
