"""Running a model in a half type."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mbaops.errors import InputError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"dtype must be float32, bfloat16 or float16, got {name}")
    return _DTYPES[name]


class Autocast(nn.Module):
    """Stands in for `model`, and runs it under autocast. Inputs and results stay float32."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.config, self.dtype = model, model.config, dtype
        self.align_corners = model.align_corners
        # A flag on the device, since reading a result here would prevent a CUDA graph.
        self.overflowed = torch.zeros((), dtype=torch.bool, device=device)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(self.model, x)

    def logits(self, x: Tensor) -> Tensor:
        return self._run(self.model.logits, x)  # type: ignore[arg-type]

    def require_finite(self) -> None:
        """Raises if a result since the last call was beyond the range of float16."""
        if self.dtype == torch.float16 and self.overflowed:
            self.overflowed.zero_()
            raise InputError("this model's values are too large for float16; use bfloat16")

    def _run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype, cache_enabled=False):
            scores = function(x).float()
        if self.dtype == torch.float16:
            self.overflowed.logical_or_(~scores.sum().isfinite())
        return scores
