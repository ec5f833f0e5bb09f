"""Lets any network's adaptive pooling be traced with dynamic sizes, which torch's own cannot be."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mbaops.reference.adaptive_pool import adaptive_avg_pool, adaptive_max_pool

_POOLS: dict[Any, Any] = {
    F.adaptive_avg_pool2d: adaptive_avg_pool,
    F.adaptive_max_pool2d: adaptive_max_pool,
}


class ExportablePools(TorchFunctionMode):
    """Inside it, adaptive pooling to a grid and `interpolate(mode="area")` take our forms."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        pool = adaptive_avg_pool if func is F.interpolate and kwargs.get("mode") == "area" else None
        if (pool := pool or _POOLS.get(func)) and args[0].dim() == 4:
            size = args[1] if len(args) > 1 else kwargs.get("size")
            sides = size if isinstance(size, Sequence) else (size, size)
            # Torch exports a global pooling as the one operator that it is.
            is_global = all(isinstance(side, int) and side == 1 for side in sides)
            if not (is_global or any(side is None for side in sides)):
                return pool(args[0], *sides)
        return func(*args, **kwargs)
