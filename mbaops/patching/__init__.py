"""Running a model from another library on the kernels, in place."""

from mbaops.patching.report import PatchReport
from mbaops.patching.swap import patch, patched, unpatch

__all__ = ["PatchReport", "patch", "patched", "unpatch"]
