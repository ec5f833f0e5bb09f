"""Reading images, masks and data sets as users keep them."""

from mbaops.lazy import submodules_of

__getattr__ = submodules_of(__name__)
