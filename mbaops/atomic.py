"""Writing files so that neither a crash, a full disk nor an oversight loses their old content."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mbaops.errors import InputError

_LONGEST_SUFFIX = 16


def require_absent(paths: Iterable[Path], overwrite: bool) -> None:
    """Refuses to replace any of `paths`, unless the user asked for that."""
    for path in () if overwrite else paths:
        if path.exists():
            raise InputError(f"{path} exists; choose another --out, or pass --overwrite")


def make_folder(path: Path) -> None:
    """Creates a folder and its parents, also behind a link whose target does not exist yet."""
    if not path.is_dir():
        Path(os.path.realpath(path)).mkdir(parents=True, exist_ok=True)
        # A path such as new/../out leads there only once its first folder exists too.
        path.mkdir(parents=True, exist_ok=True)


def draft_beside(path: Path) -> Path:
    """An unused hidden name in the folder of `path`, which is created."""
    make_folder(path.parent)
    return path.with_name(f".partial-{secrets.token_hex(8)}")


@contextmanager
def atomic_write(path: Path, *, durable: bool = True, follow: bool = False) -> Iterator[Path]:
    """Yields a hidden path with the suffix of `path`, and renames it if the block succeeds.

    `durable` flushes the content to the disk first, so that it also survives a power cut.
    A link at `path` is replaced, since its target may belong to a cache or to another folder.
    Pass `follow` where the user named the file itself: then the link's target is replaced, and
    a device or a pipe is written directly.
    """
    if follow and path.exists() and not path.is_file():
        with _blaming(path):
            yield path
        return
    target = Path(os.path.realpath(path)) if follow else path
    draft = draft_beside(target).with_suffix(path.suffix[:_LONGEST_SUFFIX])
    try:
        with _blaming(path, draft):
            yield draft
            if durable:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            if not target.is_symlink():
                with suppress(OSError):
                    shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_file(
    path: Path, content: str | bytes | memoryview, *, durable: bool = True, follow: bool = False
) -> None:
    """Writes a whole file, as `atomic_write` does. Text is stored as UTF-8."""
    with atomic_write(path, durable=durable, follow=follow) as draft:
        draft.write_bytes(_encoded(content))


def append(path: Path, content: str | bytes) -> None:
    """Adds all of `content` to the end of a log, or nothing."""
    size = path.stat().st_size
    try:
        with _blaming(path), path.open("ab") as file:
            file.write(_encoded(content))
    except OSError:
        os.truncate(path, size)
        raise


def _encoded(content: str | bytes | memoryview) -> bytes | memoryview:
    """A byte of a file name that is not UTF-8 becomes an escape that JSON reads back."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


@contextmanager
def _blaming(path: Path, draft: Path | None = None) -> Iterator[None]:
    """Names `path` in an error of the system that names its draft, or no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None or str(error.filename) not in ("None", str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
