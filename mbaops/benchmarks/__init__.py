"""Times the ops, modules and networks beside their fastest peers."""

from mbaops.benchmarks.suite import run

__all__ = ["run"]
