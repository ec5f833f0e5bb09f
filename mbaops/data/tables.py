"""Text files that users write, and CSV files that they open in a spreadsheet."""

from collections.abc import Sequence
from pathlib import Path

from mbaops.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, errors: str = "strict") -> str:
    """The content of a UTF-8 file, with or without a byte-order mark."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: over the limit of {limit >> 20} MB for such a file")
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 or CSV UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error


def read_lines(path: Path) -> list[str]:
    """The lines of a list of files that are not blank. Like file names, they may not be UTF-8."""
    text = read_text(path, errors="surrogateescape")
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 or CSV UTF-8")
    return [line.strip(" \xa0") for line in text.splitlines() if line.strip(' \t\xa0,;"')]


def text_cell(text: str) -> str:
    """A CSV cell that a spreadsheet shows as text and never runs as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def first_few(names: Sequence[str], count: int = 5) -> str:
    """The start of a list, for a message."""
    return ", ".join(names[:count]) + ", ..." * (len(names) > count)
