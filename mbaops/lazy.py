"""Imports a package's modules when they are first named, as in `mbaops.training.train`."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from mbaops.extras import require


def import_with_extra(name: str) -> ModuleType:
    """Imports one of our modules. A library that it lacks is reported with its install command."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        library = (error.name or "mbaops").partition(".")[0]
        require("export" if name.startswith("mbaops.export") else "train", library)
        raise


def submodules_of(package: str) -> Callable[[str], ModuleType]:
    """The `__getattr__` of a package."""

    def submodule(name: str) -> ModuleType:
        is_public = name.isidentifier() and not name.startswith("__")
        if not is_public or find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_with_extra(f"{package}.{name}")

    return submodule
