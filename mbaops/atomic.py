"""Writing a file so that a crash or a full disk leaves its old content in place."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
