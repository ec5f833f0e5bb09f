"""The errors that commands print without a traceback, and how their messages are printed."""

import re
import sys


class InputError(ValueError):
    """A file, folder or option that the user gave cannot be used; the message says why."""


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's CPU allocator and our kernels raise a plain RuntimeError, so the words must tell."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def readable(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which no font or encoding has."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)


def printable(text: str) -> str:
    """Control characters in a name would otherwise steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in readable(text))


def print_message(kind: str, message: object) -> None:
    """Writes an error, a warning or a note to standard error."""
    print(*map(printable, f"{kind}: {message}".split("\n")), sep="\n", file=sys.stderr)
