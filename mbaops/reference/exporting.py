"""Whether the code is being traced for an export, which needs stock ops at dynamic sizes."""

import torch


def is_exporting() -> bool:
    """``torch.compiler.is_exporting()``, which torch 2.11 takes to be true in any compilation."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
