"""Cascaded adaptive parameters (CAPs): learned scales on the branches of a concatenation."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from mbaops.errors import InputError
from mbaops.ops.cap_concat import cap_concat

CAPStrategy = Literal["never", "every_epoch", "powers_of_two"]


class CAPConcat(nn.Module):
    """Concatenation with cascaded adaptive parameters (CAPs), a learned scale for each branch.

    It takes n maps (N, C, H, W), multiplies the i-th by `n * softmax(weights)[i]`, and joins them
    over channels.

    Args:
        num_branches: n, the number of maps.
    """

    def __init__(self, num_branches: int) -> None:
        super().__init__()
        if num_branches < 1:
            raise InputError(f"CAPConcat: num_branches must be at least 1, got {num_branches}")
        self.weights = nn.Parameter(torch.ones(num_branches))

    def reset_parameters(self) -> None:
        """Sets every scale back to 1."""
        nn.init.ones_(self.weights)

    def scales(self) -> Tensor:
        """The factor on each branch; they sum to the number of branches."""
        return self.weights.shape[0] * self.weights.softmax(0)

    def forward(self, branches: Sequence[Tensor]) -> Tensor:
        return cap_concat(branches, self.weights)

    def extra_repr(self) -> str:
        return str(self.weights.shape[0])


class CAPSchedule:
    """Resets a model's cascaded adaptive parameters (CAPs) to 1 as certain epochs begin.

    This is the paper's periodic coefficient strategy. It keeps no state, so a resumed loop needs
    only the epoch's number::

        schedule = CAPSchedule(model)
        for epoch in range(1, epochs + 1):
            schedule.start_epoch(epoch)
            ...

    The optimiser's momentum is left alone.

    Args:
        model: any module that holds `CAPConcat` layers.
        strategy: "powers_of_two" (epochs 2, 4, 8 and so on), "every_epoch" or "never".
    """

    def __init__(self, model: nn.Module, strategy: str = "powers_of_two") -> None:
        if strategy not in get_args(CAPStrategy):
            raise InputError(
                f"unknown CAP strategy {strategy!r}; choose from {', '.join(get_args(CAPStrategy))}"
            )
        self.model = model
        self.strategy = strategy

    def start_epoch(self, epoch: int) -> bool:
        """Call before the first step of `epoch`, counted from 1. Returns whether it reset."""
        if epoch < 1:
            raise InputError(f"epochs count from 1, got {epoch}")
        due = self.strategy == "every_epoch" or (
            self.strategy == "powers_of_two" and epoch > 1 and epoch.bit_count() == 1
        )
        if due:
            for module in self.model.modules():
                if isinstance(module, CAPConcat):
                    module.reset_parameters()
        return due
