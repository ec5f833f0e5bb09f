"""scikit-build-core, building against the torch that the target environment already has.

The stable ABI lets any torch from 2.10 on supply the headers, so an isolated build downloads
torch, several gigabytes, only where the environment has none.
"""

import os
import sysconfig
from importlib.machinery import PathFinder
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _installed_torch() -> str | None:
    # pip's isolation hides the environment's packages from sys.path, but not from sysconfig.
    spec = PathFinder.find_spec("torch", [sysconfig.get_path("platlib")])
    return spec.submodule_search_locations[0] if spec and spec.submodule_search_locations else None


if _torch := _installed_torch():
    os.environ.setdefault("MBAOPS_TORCH_DIR", _torch)


def get_requires_for_build_wheel(  # type: ignore[no-redef]
    config_settings: dict[str, Any] | None = None,
) -> list[str]:
    torch = [] if "MBAOPS_TORCH_DIR" in os.environ else ["torch>=2.10"]
    return [*build.get_requires_for_build_wheel(config_settings), *torch]


get_requires_for_build_editable = get_requires_for_build_wheel
