"""The one layer that runs modules on fused kernels, for our own modules, `patch` and `freeze`."""

from mbaops.fusion.groups import run, run_conv, run_joined, run_linear, run_narrow
from mbaops.fusion.matcher import Add

__all__ = ["Add", "run", "run_conv", "run_joined", "run_linear", "run_narrow"]
