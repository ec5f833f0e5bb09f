"""The one layer that decides which implementation of an op runs.

The order is: a forced candidate, then one that `tune` measured, then the table in `defaults`.
"""

from mbaops.selection.choice import Decision, candidates, explain, force

__all__ = ["Decision", "candidates", "explain", "force"]
