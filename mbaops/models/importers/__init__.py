"""Turning other projects' checkpoints into model folders."""

from mbaops.models.importers.deeplab import import_deeplabv3plus
from mbaops.models.importers.espnet import import_espnet
from mbaops.models.importers.smp import import_smp

__all__ = ["import_deeplabv3plus", "import_espnet", "import_smp"]
