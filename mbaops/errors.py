"""The errors that commands print without a traceback, and how their messages are printed."""

import difflib
import re
import sys
from collections.abc import Collection
from typing import TextIO


class InputError(ValueError):
    """A file, folder or option that the user gave cannot be used; the message says why."""


def choices(given: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name."""
    closest = difflib.get_close_matches(str(given), known, n=1)
    hint = f" (did you mean {closest[0]!r}?)" if closest else ""
    return f"{hint}; choose from: {', '.join(known)}"


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's allocators for the CPU and for MPS raise a plain RuntimeError, so words must tell."""
    phrases = ("can't allocate memory", "MPS backend out of memory", "CUDA error: out of memory")
    has_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return has_type or any(phrase in str(error) for phrase in phrases)


def explain(error: Exception) -> str:
    """An error's message. That of the system is given as "file: cause"."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def readable(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which no font or encoding has."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)


def printable(text: str) -> str:
    """Control characters in a name would otherwise steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in readable(text))


def print_lines(text: object, file: TextIO | None = None) -> None:
    """Prints a text that holds names."""
    print(*map(printable, str(text).split("\n")), sep="\n", file=file, flush=True)


def print_message(kind: str, message: object) -> None:
    """Writes an error, a warning or a note to standard error."""
    print_lines(f"{kind}: {message}", sys.stderr)
