"""Optional dependencies: a missing one is reported with the command that installs it."""

from importlib.util import find_spec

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
