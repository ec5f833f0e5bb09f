"""Whether a video file ends before its container says that it does.

FFmpeg takes the end of a file for the end of its video. Counts of frames and durations cannot tell
a cut file from one that is trimmed, has a variable rate or has longer sound, but sizes in bytes
can: these containers are rows of chunks, each of which begins with its length.
"""

from collections.abc import Callable
from pathlib import Path

_HEAD = 27 + 255  # Ogg's is the longest.
_TS_PACKET_LENGTHS = (188, 192, 204)
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"sidx")
_ASF_HEADER, _ASF_DATA = b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75"


def is_cut_short(path: Path, format_name: str) -> bool:
    """False also where the format, which is named as in FFmpeg, or the file gives no lengths."""
    if not path.is_file():
        return False
    position, size = 0, path.stat().st_size
    if format_name == "mpegts":
        return all(size % length for length in _TS_PACKET_LENGTHS)
    length_of = _CHUNK_LENGTHS.get(format_name.partition(",")[0])
    if length_of is None:
        return False
    with path.open("rb") as file:
        while position < size and (length := length_of(file.read(_HEAD).ljust(_HEAD, b"\0"))):
            position += length
            file.seek(min(position, size))
    return position > size


def _mp4(head: bytes) -> int:
    length = int.from_bytes(head[:4], "big")
    if length == 1:
        length = int.from_bytes(head[8:16], "big")
    return length if head[4:8] in _MP4_BOXES else 0


def _avi(head: bytes) -> int:
    length = int.from_bytes(head[4:8], "little")
    return 8 + length if head[:4] == b"RIFF" and length != 2**32 - 1 else 0


def _asf(head: bytes) -> int:
    return int.from_bytes(head[16:24], "little") if head[:4] in (_ASF_HEADER, _ASF_DATA) else 0


def _ogg(head: bytes) -> int:
    return 27 + head[26] + sum(head[27 : 27 + head[26]]) if head[:4] == b"OggS" else 0


def _matroska(head: bytes) -> int:
    """An id and a length follow each other. The leading zero bits of each count its other bytes."""
    start = 9 - head[0].bit_length()
    width = 9 - head[start].bit_length()
    if start > 4 or width > 8:
        return 0
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(head[start : start + width], "big") & unknown
    # A live recording leaves the outer lengths unknown, and then the chunks inside tell.
    return start + width + (0 if length == unknown else length)


_CHUNK_LENGTHS: dict[str, Callable[[bytes], int]] = {
    "asf": _asf,
    "avi": _avi,
    "matroska": _matroska,
    "mov": _mp4,
    "ogg": _ogg,
}
