"""Scoring a model on a data set, and checking a data set by itself."""

from mbaops.lazy import submodules_of

__getattr__ = submodules_of(__name__)
