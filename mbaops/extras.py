"""Optional dependencies: a missing one is reported with the command that installs it."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mbaops.errors import InputError


class MissingExtraError(InputError, ImportError):
    """A feature needs libraries that are not installed."""


def require(extra: str, *modules: str) -> None:
    """Raises unless the top-level `modules`, which `extra` installs, can be imported."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"not installed: {', '.join(missing)}. "
            f'In the mbaops source folder, run: pip install ".[{extra}]"'
        )


def import_without_telemetry(name: str) -> Any:
    """Imports onnxruntime or openvino, each of which would report its use over the network."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if name == "openvino":
        # Its converter reports as it is imported. The runtime works without it.
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    return import_module(name)
