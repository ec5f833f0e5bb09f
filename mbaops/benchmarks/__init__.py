"""Times the ops, modules and networks beside their fastest peers."""

from mbaops.benchmarks.patched import compare_patched
from mbaops.benchmarks.suite import run

__all__ = ["compare_patched", "run"]
