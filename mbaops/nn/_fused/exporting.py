"""The switch by which `export_onnx` gets the forms that save work in any runtime.

Every other export records a module's definition.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mbaops._compat import is_exporting

_depth = 0


@contextmanager
def exporting_forms() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def exports_forms() -> bool:
    """Whether an export is being traced inside `exporting_forms`."""
    return _depth > 0 and is_exporting()
