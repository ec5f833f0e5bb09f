"""Writing files so that neither a crash, a full disk nor an oversight loses their old content."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mbaops.errors import InputError


def require_absent(paths: Iterable[Path], overwrite: bool) -> None:
    """Refuses to replace any of `paths`, unless the user asked for that."""
    for path in () if overwrite else paths:
        if path.exists():
            raise InputError(f"{path} exists; choose another --out, or pass --overwrite")


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a hidden path beside `path`, and renames it to `path` if the block succeeds.

    `durable` flushes the content to the disk first, so that it also survives a power cut.
    """
    draft = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        if durable:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
