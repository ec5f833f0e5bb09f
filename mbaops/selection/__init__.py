"""The one layer that decides which implementation of an op runs.

The order is: a forced candidate, then one that was measured, then the table in `defaults`. On a GPU
a kernel also has to pass a check at its first use.
"""

from mbaops.selection.choice import Decision, candidates, explain, force

__all__ = ["Decision", "candidates", "explain", "force"]
